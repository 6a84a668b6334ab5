"""The linear layers of all local experts as one grouped matrix product. Their weights stay separate parameters."""

import functools
from collections.abc import Sequence

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.memory.gradients import WeightGradient, stay_out_of_graph

_BLOCK = 4096


def grouped_linear(x: Tensor, weights: Sequence[Tensor], ends: Tensor, *, notify: bool = True) -> Tensor:
    """Multiply each expert's tokens by the transpose of its weight, giving `[tokens, out_features]`.

    Nothing else may contribute to the weights' gradients: see `exclusive` in `WeightGradient.finish`.

    Args:
        x: `[tokens, in_features]`, sorted by expert.
        weights: One `[out_features, in_features]` for each expert.
        ends: int32 `[experts]`, on the device of `x`. Expert i takes the rows from `ends[i - 1]` up to `ends[i]`.
        notify: Pass False if no hook waits for the weights' gradients. If all weights have an fp32 `main_grad`,
            they then stay out of the autograd graph, whose cost on the host grows with their number.
    """
    direct = stay_out_of_graph(weights, x, notify=notify)
    return _GroupedLinear.apply(x.contiguous(), ends, list(weights), *(() if direct else weights))


class _GroupedLinearContext(FunctionCtx):
    saved_tensors: tuple[Tensor]
    weights: list[Tensor]
    ends: Tensor
    in_graph: bool
    """Whether autograd expects gradients for the weights."""


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _GroupedLinearContext, x: Tensor, ends: Tensor, weights: list[Tensor], *in_graph: Tensor
    ) -> Tensor:
        ctx.weights, ctx.ends, ctx.in_graph = weights, ends, bool(in_graph)
        ctx.save_for_backward(x)
        return F.grouped_mm(x, torch.stack(weights).mT, offs=ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: _GroupedLinearContext, dout: Tensor) -> tuple[Tensor | None, ...]:
        (x,), dout = ctx.saved_tensors, dout.contiguous()
        dx = F.grouped_mm(dout, torch.stack(ctx.weights), offs=ctx.ends)
        if not any(weight.requires_grad for weight in ctx.weights):
            return dx, None, None, *[None] * len(ctx.weights)
        dweights = F.grouped_mm(dout.T, x, offs=ctx.ends).contiguous()
        if not ctx.in_graph:
            _add_to_each([weight.main_grad for weight in ctx.weights], dweights)  # type: ignore[attr-defined]
            return dx, None, None
        accumulators = [WeightGradient(weight) for weight in ctx.weights]
        _add_to_each([accumulator.total for accumulator in accumulators], dweights)
        return dx, None, None, *(accumulator.finish(exclusive=True) for accumulator in accumulators)


def _add_to_each(totals: Sequence[Tensor], stack: Tensor) -> None:
    """`totals[i] += stack[i]` in one kernel launch. With mixed dtypes, PyTorch would launch one for each tensor."""
    (offsets, aligned), size = offsets_of(totals), totals[0].numel()
    _add_stack[triton.cdiv(size, _BLOCK), len(totals)](stack, totals[0], offsets, size, ALIGNED=aligned, BLOCK=_BLOCK)


def offsets_of(totals: Sequence[Tensor]) -> tuple[Tensor, bool]:
    """Where each buffer starts, in elements after the first one's start; and whether all are multiples of 8."""
    first = totals[0]
    if not all(total.is_contiguous() and total.dtype == first.dtype for total in totals):
        raise ValueError("the experts' gradient buffers must be contiguous, and of one dtype")
    origin = first.data_ptr()
    return _offsets(tuple(total.data_ptr() - origin for total in totals), first.element_size(), first.device)


@functools.lru_cache(maxsize=4096)
def _offsets(distances: tuple[int, ...], itemsize: int, device: torch.device) -> tuple[Tensor, bool]:
    offsets = [distance // itemsize for distance in distances]
    return torch.tensor(offsets, device=device), not any(offset % 8 for offset in offsets)


@triton.jit
def _add_stack(
    stack: tl.tensor, first: tl.tensor, offsets: tl.tensor, size: tl.tensor, ALIGNED: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    member, index = tl.program_id(1).to(tl.int64), tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    offset = tl.load(offsets + member)
    if ALIGNED:
        offset = offset // 8 * 8  # changes nothing, but lets the compiler use 16-byte loads and stores
    place, inside = first + offset + index, index < size
    addend = tl.load(stack + member * size + index, inside)
    tl.store(place, tl.load(place, inside) + addend.to(first.dtype.element_ty), inside)
