"""Gathering and summing rows, to permute tokens for experts. Sums are in fp32 and deterministic: no atomics."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import FunctionCtx

_BLOCK = 1024


def take_rows(x: Tensor, index: Tensor) -> Tensor:
    """`x[index]`: `[n, width]` from `x`, `[rows, width]`, and `index`, `[n]`. Its backward pass is `sum_rows`."""
    return _TakeRows.apply(x, index)


def sum_rows(x: Tensor, index: Tensor, rows: int) -> Tensor:
    """`zeros(rows, width).index_add(0, index, x)`, for `x`, `[n, width]`, and `index`, `[n]`. Differentiable."""
    return _SumRows.apply(x, index, rows)


def add_rows(total: Tensor, x: Tensor, index: Tensor, *, keep: bool = True) -> None:
    """`total.index_add_(0, index, x)`, in place and outside autograd.

    Args:
        total: `[rows, width]`, contiguous.
        x: `[n, width]`.
        index: `[n]`: the row of `total` to which each row of `x` is added.
        keep: If False, `total` starts from zero, and so may be uninitialized.
    """
    rows, width = total.shape
    destinations, sources = index.int().sort(stable=True)
    starts = torch.searchsorted(destinations, torch.arange(rows + 1, device=x.device, dtype=torch.int32))
    _add_rows[rows, triton.cdiv(width, _BLOCK)](total, x.contiguous(), sources, starts, width, KEEP=keep, BLOCK=_BLOCK)


class _RowsContext(FunctionCtx):
    index: Tensor
    rows: int


class _TakeRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _RowsContext, x: Tensor, index: Tensor) -> Tensor:
        ctx.index, ctx.rows = index, len(x)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: _RowsContext, gradient: Tensor) -> tuple[Tensor, None]:
        return sum_rows(gradient, ctx.index, ctx.rows), None


class _SumRows(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _RowsContext, x: Tensor, index: Tensor, rows: int) -> Tensor:
        ctx.index = index
        if len(x) == 0:
            return x.new_zeros(rows, x.shape[1])
        total = x.new_empty(rows, x.shape[1])
        add_rows(total, x, index, keep=False)
        return total

    @staticmethod
    def backward(ctx: _RowsContext, gradient: Tensor) -> tuple[Tensor, None, None]:
        return take_rows(gradient, ctx.index), None, None


@triton.jit
def _add_rows(
    total: tl.tensor, x: tl.tensor, sources: tl.tensor, starts: tl.tensor, width: tl.tensor, KEEP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    start, stop = tl.load(starts + row), tl.load(starts + row + 1)
    if KEEP and start == stop:
        return
    inside, value = column < width, tl.zeros((BLOCK,), tl.float32)
    for first in range(start, stop, 8):
        for position in tl.static_range(8):  # so that several loads are under way at once
            wanted = first + position < stop
            source = tl.load(sources + first + position, wanted, 0)
            value += tl.load(x + source * width + column, inside & wanted, 0.0).to(tl.float32)
    place = total + row * width + column
    if KEEP:
        value += tl.load(place, inside).to(tl.float32)
    tl.store(place, value.to(total.dtype.element_ty), inside)
