"""RMSNorm whose output goes straight to FP8, if an FP8 product is what reads it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from torch.utils._pytree import tree_map_only

from yunmo_megatron.fp8.projection import as_source
from yunmo_megatron.fp8.quantizer import operations_for
from yunmo_megatron.fp8.sources import Normalized, Source
from yunmo_megatron.fused.residual_norm import ResidualNorm


class DeferredNorm(Tensor):
    """A norm's output that is not computed yet. Any PyTorch operation on it computes it, once, and so sees its values.

    It has no memory of its own, so it must not be given to a kernel from outside PyTorch.
    """

    source: Normalized
    eps: float
    _computed: Tensor | None
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, source: Normalized, eps: float, shape: torch.Size) -> "DeferredNorm":
        deferred = Tensor._make_wrapper_subclass(cls, shape, dtype=source.x.dtype, device=source.x.device)
        deferred.source, deferred.eps, deferred._computed = source, eps, None
        return deferred

    def computed(self) -> Tensor:
        if self._computed is None:
            x, _, weight = self.source
            self._computed = torch.rms_norm(x.view(self.shape).to(weight.dtype), weight.shape, weight, self.eps).to(
                x.dtype
            )
        return self._computed

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        function: Callable[..., Any],
        types: object,
        args: tuple[Any, ...] = (),
        kwargs: dict[str, Any] | None = None,
    ) -> Any:
        args, named = tree_map_only(cls, cls.computed, (args, kwargs or {}))
        return function(*args, **named)


def input_source(x: Tensor) -> Source:
    """What to quantize for the input `x`. Once a deferred norm has values, someone may have changed them in place."""
    return x.source if isinstance(x, DeferredNorm) and x._computed is None else as_source(x)


class DeferringRMSNorm(ResidualNorm):
    """An `nn.RMSNorm` that returns a `DeferredNorm`, and its input for use as the residual."""

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        return _DeferringRMSNorm.apply(x.contiguous(), self.scale(), self.eps or torch.finfo(x.dtype).eps)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, Tensor, Tensor]


class _DeferringRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        rows = x.detach().flatten(0, -2)
        inverse_rms = operations_for(x).inverse_rms(rows, eps)
        ctx.save_for_backward(x, weight, inverse_rms)
        return DeferredNorm(Normalized(rows, inverse_rms, weight.detach()), eps, x.shape), x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor, dresidual: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, inverse_rms = ctx.saved_tensors
        dx, dweight = operations_for(x).norm_gradients(dout, dresidual, x, weight, inverse_rms)
        return dx, dweight, None
