"""All experts' linear layers in one grouped matrix product, and moving tokens to them without atomics."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from yunmo_megatron.memory.gradients import WeightGradient


def grouped_linear(x: Tensor, weights: Sequence[Tensor], ends: Tensor) -> Tensor:
    """Rows `ends[i - 1]:ends[i]` of `x` times `weights[i].T`. `ends` is int32, on the device of `x`.

    The weights must get gradients only through this function (see `WeightGradient.finish`).
    """
    return _GroupedLinear.apply(x.contiguous(), ends, *weights)


class _GroupedLinear(torch.autograd.Function):
    """The weights stay separate parameters. Stacking them takes a small part of the product's time."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, ends: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights, ctx.ends = weights, ends
        ctx.save_for_backward(x)
        return F.grouped_mm(x, torch.stack(weights).mT, offs=ends)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (x,), dout = ctx.saved_tensors, dout.contiguous()
        dx = F.grouped_mm(dout, torch.stack(ctx.weights), offs=ctx.ends)
        sums = [WeightGradient(weight) if weight.requires_grad else None for weight in ctx.weights]
        for own, dweight in zip(sums, F.grouped_mm(dout.T, x, offs=ctx.ends), strict=True):
            if own:
                own.total.add_(dweight)
        return dx, None, *(own.finish(exclusive=True) if own else None for own in sums)


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`, whose gradient is `sum_rows`."""
    return _TakeRows.apply(x, index)


def sum_rows(x: Tensor, index: Tensor, rows: int) -> Tensor:
    """`zeros(rows).index_add(0, index, x)`, summed in fp32 and in a fixed order."""
    return _SumRows.apply(x, index, rows)


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.rows = index, len(x)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_rows(gradient, ctx.index, ctx.rows), None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, rows: int) -> Tensor:
        ctx.index = index
        if len(x) == 0:
            return x.new_zeros(rows, x.shape[1])
        destinations, sources = index.sort(stable=True)
        starts = torch.searchsorted(destinations, torch.arange(rows, device=x.device))
        return F.embedding_bag(sources, x.detach(), starts, mode="sum")

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return take_rows(gradient, ctx.index), None, None
