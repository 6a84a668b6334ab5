"""What a step changes even without an update, so that a bad step can be undone as if its batch had been skipped."""

import random
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from megatron.core.optimizer import MegatronOptimizer
from megatron.core.optimizer.grad_scaler import MegatronGradScaler
from megatron.core.tensor_parallel import get_cuda_rng_tracker
from megatron.core.transformer.moe.moe_logging import get_moe_metrics_tracker
from megatron.core.transformer.multi_token_prediction import MTPLossLoggingHelper
from torch import Tensor, nn


class StepState:
    """The random generators, the model's stored buffers (a router's bias), FP8's history, and fp16's loss scale."""

    def __init__(self, model: Sequence[nn.Module], optimizer: MegatronOptimizer) -> None:
        modules = [module for chunk in model for module in chunk.modules()]
        self.buffers = [(module, name) for module in modules for name in _stored_buffers(module)]
        self.quantized: list[Any] = [module for module in modules if hasattr(module, "fp8_meta")]
        self.scalers = list(_loss_scalers(optimizer))
        self.copies: list[Tensor] = []

    def record(self) -> None:
        self.generators = random.getstate(), np.random.get_state(), torch.get_rng_state(), torch.cuda.get_rng_state()
        self.streams = get_cuda_rng_tracker().get_states()
        # A graph-safe tracker hands out live generators, which go on advancing.
        self.live = [(live, live.get_state()) for live in self.streams.values() if isinstance(live, torch.Generator)]
        self.scales = [scaler.state_dict() for scaler in self.scalers]
        self.tensors = [getattr(module, name) for module, name in self.buffers]
        self.tensors += [tensor for history in self._fp8_histories() for tensor in history]
        if len(self.copies) != len(self.tensors):
            self.copies = [torch.empty_like(tensor) for tensor in self.tensors]
        if self.tensors:
            torch._foreach_copy_(self.copies, self.tensors)

    @torch.no_grad()
    def restore(self) -> None:
        python, numpy, host, device = self.generators
        random.setstate(python)
        np.random.set_state(numpy)
        torch.set_rng_state(host)
        torch.cuda.set_rng_state(device)
        for generator, state in self.live:
            generator.set_state(state)
        get_cuda_rng_tracker().set_states(dict(self.streams))
        for scaler, scale in zip(self.scalers, self.scales, strict=True):
            scaler.load_state_dict(scale)
        for maxima, scales in self._fp8_histories():  # those that this step created go back to how they begin
            maxima.zero_()
            scales.fill_(1.0)
        for tensor, copy in zip(self.tensors, self.copies, strict=True):
            tensor.copy_(copy)
        for (module, name), tensor in zip(self.buffers, self.tensors, strict=False):
            if getattr(module, name) is not tensor:  # a router replaces its bias by one in fp32 when it first runs
                getattr(module, name).copy_(tensor)
        get_moe_metrics_tracker().clear()
        MTPLossLoggingHelper.clean_metrics_in_tracker()

    def _fp8_histories(self) -> Iterator[tuple[Tensor, Tensor]]:
        """Those of Transformer Engine's delayed scaling. Every other recipe takes its scales from the tensor alone."""
        for module in self.quantized:
            for state in map(module.fp8_meta.get, ("scaling_fwd", "scaling_bwd")):
                if hasattr(state, "amax_history"):
                    yield state.amax_history, state.scale


def _stored_buffers(module: nn.Module) -> list[str]:
    names = (name for name, buffer in module._buffers.items() if buffer is not None)
    return [name for name in names if name not in module._non_persistent_buffers_set]


def _loss_scalers(optimizer: MegatronOptimizer) -> Iterator[MegatronGradScaler]:
    for link in getattr(optimizer, "chained_optimizers", ()):
        yield from _loss_scalers(link)
    if scaler := vars(optimizer).get("grad_scaler"):
        yield scaler
