"""Linear layers whose weight is split over both axes of a grid.

A layer all-gathers tokens over one axis, multiplies, and reduce-scatters tokens over the other. It goes chunk by chunk,
so that the next chunk's gather and the last one's scatter run beside each product. Weight gradients are summed in fp32,
and go straight to `main_grad` if the weight has one.
"""

from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.memory.gradients import WeightGradient, add_product
from yunmo_megatron.memory.linear import project
from yunmo_megatron.memory.scan import save_ahead
from yunmo_megatron.tp2d.exchange import join_channels
from yunmo_megatron.tp2d.grid import Grid


def inward_linear(outer: Tensor, weight: Tensor, grid: Grid) -> Tensor:
    """A block's first layer: `[S / x, ..., in / y]` to `[S / y, ..., out / x]`. `weight` is `[out / x, in / y]`."""
    return _linear(outer, weight, grid.x_group, grid.y_group, grid.chunks_of(len(outer) * grid.x))


def outward_linear(inner: Tensor, weight: Tensor, grid: Grid) -> Tensor:
    """A block's last layer: `[S / y, ..., in / x]` to `[S / x, ..., out / y]`. `weight` is `[out / y, in / x]`."""
    return _linear(inner, weight, grid.y_group, grid.x_group, grid.chunks_of(len(inner) * grid.y))


def down_projection(outer: Tensor, weight: Tensor, grid: Grid) -> Tensor:
    """A projection to a few channels that all heads share, such as a latent. Only its narrow output is sent.

    Args:
        outer: `[S / x, ..., in / y]`.
        weight: `[out, in / y]`, the same along X. Sum its gradient over X.
        grid: The ranks.

    Returns:
        `[S / (x * y), ..., out]`. An all-gather over X gives the tokens of the inner layout.
    """
    (partial,) = project(outer, [weight])
    return join_channels(partial, grid, in_inner_order=True).unflatten(-1, (grid.y, -1)).sum(-2)


def _linear(x: Tensor, weight: Tensor, gather: dist.ProcessGroup, scatter: dist.ProcessGroup, chunks: int) -> Tensor:
    link = save_ahead(x)
    return _Linear.apply(x, weight, (gather, scatter), chunks, link, link.grad_fn)


def _gathered(tensor: Tensor, group: dist.ProcessGroup, chunks: int) -> Iterator[Tensor]:
    """Each chunk with the tokens of all ranks, as `[rows, channels]`. The next is already on its way."""
    pieces = tensor.contiguous().view(chunks, -1, tensor.shape[-1])
    if group.size() == 1:
        yield from pieces
        return

    def start(piece: Tensor) -> tuple[Tensor, dist.Work]:
        whole = piece.new_empty(group.size() * len(piece), piece.shape[1])
        return whole, dist.all_gather_into_tensor(whole, piece, group, async_op=True)

    arriving = [start(pieces[0])]
    for following in range(1, chunks + 1):
        arriving += map(start, pieces[following : following + 1])
        whole, work = arriving.pop(0)
        work.wait()
        yield whole


class _ScatteredProducts:
    """Fills `out` chunk by chunk with this rank's tokens of products that are summed over `group`."""

    def __init__(self, out: Tensor, group: dist.ProcessGroup, chunks: int) -> None:
        self.out, self.group, self.slots = out, group, iter(out.view(chunks, -1, out.shape[-1]))
        self.leaving: dist.Work | None = None

    def add(self, rows: Tensor, matrix: Tensor) -> None:
        if self.group.size() == 1:
            torch.mm(rows, matrix, out=next(self.slots))
            return
        work = dist.reduce_scatter_tensor(next(self.slots), rows @ matrix, group=self.group, async_op=True)
        self.wait()  # for the chunk before, which frees its buffer
        self.leaving = work

    def wait(self) -> Tensor:
        if self.leaving is not None:
            self.leaving.wait()
        return self.out


class _LinearContext(FunctionCtx):
    saved_input: Any
    needs_input_grad: tuple[bool, ...]
    weight: Tensor
    groups: tuple[dist.ProcessGroup, dist.ProcessGroup]
    chunks: int


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _LinearContext,
        x: Tensor,
        weight: Tensor,
        groups: tuple[dist.ProcessGroup, dist.ProcessGroup],
        chunks: int,
        link: Tensor,
        saved_input: object,
    ) -> Tensor:
        # The weight bypasses `save_for_backward`: under a checkpoint it would come back without `main_grad`.
        ctx.weight, ctx.groups, ctx.chunks, ctx.saved_input = weight, groups, chunks, saved_input
        gather, scatter = groups
        out = x.new_empty(len(x) * gather.size() // scatter.size(), *x.shape[1:-1], len(weight))
        products = _ScatteredProducts(out, scatter, chunks)
        for rows in _gathered(x, gather, chunks):
            products.add(rows, weight.T)
        return products.wait()

    @staticmethod
    @once_differentiable
    def backward(ctx: _LinearContext, dout: Tensor) -> tuple[Tensor | None, ...]:
        (x,), (gather, scatter), weight = ctx.saved_input.saved_tensors, ctx.groups, ctx.weight
        trains, gradient = ctx.needs_input_grad[1], WeightGradient(weight)
        inputs, dx = _gathered(x, gather, ctx.chunks), _ScatteredProducts(x.new_empty(x.shape), gather, ctx.chunks)
        for drows in _gathered(dout, scatter, ctx.chunks):
            dx.add(drows, weight)
            if trains:
                add_product(gradient.total, drows.T, next(inputs))
        return dx.wait(), gradient.finish(exclusive=True) if trains else None, None, None, None, None
