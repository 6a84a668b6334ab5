"""How large a job's rounding errors are, and noise of that size for the plain model."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from yunmo_megatron.description import Run

FP32 = 2.0**-22
"""A few of fp32's roundings: a single one would itself be rounded away when it is added."""
_TF32, _BF16 = 2.0**-11, 2.0**-8
_LARGEST_ERROR = {"fp32": FP32, "fp16": 2.0**-11, "bf16": _BF16, "fp8": 2.0**-4, "fp4": 2.0**-2}


@dataclass(frozen=True)
class Rounding:
    """The largest relative error of one rounding, in each part of a step."""

    activations: float
    products: float
    """In the layers' matrix products."""
    optimizer: float

    @classmethod
    def of(cls, run: Run) -> "Rounding":
        activations = _LARGEST_ERROR[run.precision.dtype]
        if run.device == "cuda" and (run.backend.uses_te or {"K", "G", "M"} & set(run.geometry.symbols)):
            activations = max(activations, _TF32)  # their kernels multiply fp32 in TF32
        quantization = "fp8" if "fp8" in run.features else run.precision.quantization
        iterates_in_16_bits = run.device == "cuda" if "optimizer" in run.features else "muon" in run.args.optimizer
        return cls(
            activations,
            _LARGEST_ERROR[quantization] if quantization else activations,
            _BF16 if iterates_in_16_bits else FP32,
        )

    def coarser(self, other: "Rounding") -> "Rounding":
        return Rounding(*map(max, vars(self).values(), vars(other).values()))


class Noise:
    """Moves tensors as rounding would, with random numbers that no run draws from."""

    def __init__(self, rounding: Rounding, seed: int) -> None:
        self.rounding, self.generator = rounding, torch.Generator().manual_seed(seed)

    def added_to(self, tensor: Tensor, size: float) -> Tensor:
        shifts = torch.empty(tensor.shape).uniform_(-size, size, generator=self.generator)
        return torch.addcmul(tensor, tensor, shifts.to(tensor))

    def size_for(self, name: str, module: nn.Module) -> float | None:
        """How far to move the module's output, and that output's gradient; None where nothing is rounded."""
        weights = list(module.parameters(recurse=False))
        if any(weight.dim() == 2 for weight in weights) and not name.startswith("embedding"):
            return self.rounding.activations if name.endswith("router") else self.rounding.products
        return self.rounding.activations if weights or hasattr(module, "layer_number") else None

    def both_ways(self, tensor: Tensor, size: float) -> Tensor:
        return _Noisy.apply(tensor, self, size)


class _Noisy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, noise: Noise, size: float) -> Tensor:
        ctx.noise, ctx.size = noise, size
        return noise.added_to(tensor, size)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return ctx.noise.added_to(gradient, ctx.size), None, None
