"""The all-to-all between the outer layout and whole tokens."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.sequence.documents import upload
from yunmo_megatron.tp2d.grid import Grid, inner_positions, outer_positions


def split_channels(whole_tokens: Tensor, grid: Grid) -> Tensor:
    """From `[S / (x * y), ..., c]`, where rank r has the r-th run of the tokens, to `[S / x, ..., c / y]`."""
    if whole_tokens.shape[-1] % grid.y:
        raise ValueError(f"{whole_tokens.shape[-1]} channels do not divide among {grid.y} ranks")
    route = _route_of(grid, len(whole_tokens) * grid.x * grid.y, False, whole_tokens.device)
    return _Exchange.apply(whole_tokens, grid, route.split, route.join)


def join_channels(outer: Tensor, grid: Grid, *, in_inner_order: bool = False) -> Tensor:
    """The inverse of `split_channels`.

    Args:
        outer: `[S / x, ..., c / y]`.
        grid: The ranks.
        in_inner_order: Rank (i, j) gets the i-th contiguous part of the tokens that it has in the inner layout, so
            that an all-gather over X gives those.
    """
    route = _route_of(grid, len(outer) * grid.x, in_inner_order, outer.device)
    return _Exchange.apply(outer, grid, route.join, route.split)


@dataclass(frozen=True)
class _Side:
    """One layout's end of the all-to-all."""

    to_wire: Tensor
    """Puts its rows into the order of the peers that they go to."""
    from_wire: Tensor
    counts: list[int]
    """The rows for each peer."""


@dataclass(frozen=True)
class _Route:
    outer: _Side
    whole: _Side

    def join(self, outer: Tensor, grid: Grid) -> Tensor:
        sent = outer.index_select(0, self.outer.to_wire)
        received = _all_to_all(sent, self.outer, self.whole, grid).unflatten(0, (grid.y, -1))
        joined = outer.new_empty(received.shape[1], *outer.shape[1:-1], grid.y * outer.shape[-1])
        torch.index_select(received.movedim(0, -2), 0, self.whole.from_wire, out=joined.unflatten(-1, (grid.y, -1)))
        return joined

    def split(self, whole: Tensor, grid: Grid) -> Tensor:
        sent = whole.unflatten(-1, (grid.y, -1)).movedim(-2, 0).index_select(1, self.whole.to_wire).flatten(0, 1)
        return _all_to_all(sent, self.whole, self.outer, grid).index_select(0, self.outer.from_wire)


def _all_to_all(sent: Tensor, source: _Side, target: _Side, grid: Grid) -> Tensor:
    received = sent.new_empty(sent.shape)
    dist.all_to_all_single(received, sent.contiguous(), target.counts, source.counts, grid.group)
    return received


def _route_of(grid: Grid, tokens: int, in_inner_order: bool, device: torch.device) -> _Route:
    return _route(tokens, grid.x, grid.y, grid.chunks_of(tokens), grid.group.rank(), in_inner_order, device)


@functools.lru_cache(maxsize=16)
def _route(tokens: int, x: int, y: int, chunks: int, rank: int, in_inner_order: bool, device: torch.device) -> _Route:
    def side(to_wire: Tensor, counts: list[int]) -> _Side:
        return _Side(upload(to_wire, device), upload(to_wire.argsort(), device), counts)

    outer, share = outer_positions(tokens, x, y, chunks), tokens // (x * y)
    places = inner_positions(tokens, y).flatten().argsort()[outer] if in_inner_order else outer
    owners, rows = places // share, places % share
    own, arriving = owners[rank % x], owners == rank
    return _Route(
        side(own.argsort(stable=True), own.bincount(minlength=x * y).tolist()),
        side(rows[arriving], arriving.sum(1).tolist() * y),
    )


_Move = Callable[[Tensor, Grid], Tensor]


class _ExchangeContext(FunctionCtx):
    grid: Grid
    reverse: _Move


class _Exchange(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _ExchangeContext, tensor: Tensor, grid: Grid, move: _Move, reverse: _Move) -> Tensor:
        ctx.grid, ctx.reverse = grid, reverse
        return move(tensor, grid)

    @staticmethod
    @once_differentiable
    def backward(ctx: _ExchangeContext, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.reverse(gradient, ctx.grid), None, None, None
