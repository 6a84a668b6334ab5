"""Muon's step on a GPU for matrices that are whole on this rank, with a few launches for each batch of one shape.

A model with experts has hundreds of small matrices. Launches for each of them would take longer than the arithmetic.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.optim.coefficients import schedule
from yunmo_megatron.optim.iteration import iterate
from yunmo_megatron.optim.layout import Part
from yunmo_megatron.optim.matrices import Piece
from yunmo_megatron.optim.operations import reciprocal, working_dtype
from yunmo_megatron.sequence.documents import upload

_DEVICES = ("cuda",)


class Tensors(NamedTuple):
    """A weight and all that its step touches, as plain tensors of one shape."""

    weight: Tensor
    gradient: Tensor
    momentum: Tensor
    compensation: Tensor | None


class WholeMatrices:
    """Collects the matrices of one parameter `group`, and updates a batch as soon as it has `bucket_elements`."""

    def __init__(self, group: dict[str, Any], bucket_elements: int, gradient_scale: Tensor | None = None) -> None:
        self._group, self._bucket_elements, self._gradient_scale = group, bucket_elements, gradient_scale
        self._batches: dict[tuple[int, int, torch.dtype, torch.device], list[tuple[int, ...]]] = {}

    def add(self, tensors: Tensors, parts: Sequence[Part | Piece]) -> bool:
        """Take a weight's matrices, if the kernels can read them 16 bytes at a time. Returns whether it did."""
        dtype, device, shape = tensors.weight.dtype, tensors.weight.device, tensors.weight.shape
        if device.type not in _DEVICES or dtype == torch.float64:
            return False
        addresses = [0 if tensor is None else tensor.data_ptr() for tensor in tensors]
        runs = [found for part in parts if (found := part.runs(shape)) and found[1]]
        if (
            any(own is not None and (own.dtype != dtype or not own.is_contiguous()) for own in tensors)
            or any(address % 16 for address in addresses)
            or any(part.matrix.rows % 8 or part.matrix.columns % 8 for part in parts)
            or len(runs) < len(parts)
        ):
            return False
        for part, rows in zip(parts, runs, strict=True):
            entry = *addresses, *rows, int(part.matrix.rows > part.matrix.columns)
            short, long = part.matrix.wide_shape
            batch = self._batches.setdefault(key := (short, long, dtype, device), [])
            batch.append(entry)
            if (len(batch) + 1) * short * long > self._bucket_elements:
                self._step(self._batches.pop(key), *key)
        return True

    def finish(self) -> None:
        """Update the batches that have not filled."""
        for key, batch in self._batches.items():
            self._step(batch, *key)

    def _step(
        self, batch: list[tuple[int, ...]], short: int, long: int, dtype: torch.dtype, device: torch.device
    ) -> None:
        from yunmo_megatron.optim import whole_kernels as kernels

        table = upload(torch.tensor(batch, device="cpu"), device)
        group, like = self._group, torch.empty(0, dtype=dtype, device=device)
        x, lr = like.new_empty(len(batch), short, long, dtype=working_dtype(like)), float(group["lr"])
        mixing = self._gradient_scale, group["momentum"], group["nesterov"]
        with torch.cuda.device_of(x):
            norms = kernels.add_gradients(table, like, x.shape, *mixing)
            kernels.normalize(table, like, x, reciprocal(norms), *mixing)
            x = iterate(x, schedule(group["newton_schulz_coefficients"], group["newton_schulz_steps"]))
            size = group["rms_scale_factor"] * math.sqrt(long)
            kernels.update(table, like, x, -lr * size, 1 - lr * group["weight_decay"])
