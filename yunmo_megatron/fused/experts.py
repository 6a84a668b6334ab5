"""All experts' linear layers in one grouped matrix product. Their weights stay separate parameters."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable

from yunmo_megatron.memory.gradients import WeightGradient

_BLOCK = 4096


def grouped_linear(x: Tensor, weights: Sequence[Tensor], ends: Tensor, *, notify: bool = True) -> Tensor:
    """Rows `ends[i - 1]:ends[i]` of `x` times `weights[i].T`. `ends` is int32, on the device of `x`.

    The weights must get gradients only through this function (see `WeightGradient.finish`).

    Args:
        notify: False says that no hook waits for the weights' gradients. Weights with an fp32 `main_grad` then
            stay out of the autograd graph, whose cost on the host grows with their number.
    """
    direct = not notify and x.requires_grad and all(map(_has_fp32_buffer, weights))
    return _GroupedLinear.apply(x.contiguous(), ends, list(weights), *(() if direct else weights))


def _has_fp32_buffer(weight: Any) -> bool:
    return weight.requires_grad and hasattr(weight, "main_grad") and weight.main_grad.dtype == torch.float32


class _GroupedLinear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, weights: list[Tensor], *in_graph: Tensor) -> Tensor:
        ctx.weights, ctx.ends, ctx.in_graph = weights, ends, bool(in_graph)
        ctx.save_for_backward(x)
        return F.grouped_mm(x, torch.stack(weights).mT, offs=ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (x,), dout = ctx.saved_tensors, dout.contiguous()
        dx = F.grouped_mm(dout, torch.stack(ctx.weights), offs=ctx.ends)
        dweights = F.grouped_mm(dout.T, x, offs=ctx.ends).contiguous()
        if not ctx.in_graph:
            _add_to_each([weight.main_grad for weight in ctx.weights], dweights)
            return dx, None, None
        sums = [WeightGradient(weight) for weight in ctx.weights]
        _add_to_each([own.total for own in sums], dweights)
        return dx, None, None, *(own.finish(exclusive=True) if own.weight.requires_grad else None for own in sums)


def _add_to_each(totals: Sequence[Tensor], stack: Tensor) -> None:
    """`totals[i] += stack[i]` in one launch. PyTorch takes one for each tensor where the precisions differ."""
    first = totals[0]
    if not all(own.is_contiguous() and own.dtype == first.dtype for own in totals):
        raise ValueError("the experts' gradient buffers must be contiguous, and of one dtype")
    size, origin = first.numel(), first.data_ptr()
    offsets, aligned = _offsets(tuple(own.data_ptr() - origin for own in totals), first.element_size(), stack.device)
    _add_stack[triton.cdiv(size, _BLOCK), len(totals)](stack, first, offsets, size, ALIGNED=aligned, BLOCK=_BLOCK)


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
        offset = offset // 8 * 8  # which tells the compiler that it may move 16 bytes at a time
    place, inside = first + offset + index, index < size
    addend = tl.load(stack + member * size + index, inside)
    tl.store(place, tl.load(place, inside) + addend.to(first.dtype.element_ty), inside)
