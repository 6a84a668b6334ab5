"""The all-to-all between "some tokens, all heads" and "all tokens, some heads".

Any number of tensors travel in one collective. Starting an exchange and waiting for it are separate autograd
nodes, so whatever runs between the two overlaps it, in the backward pass as well.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from yunmo_megatron.sequence.zigzag import Order

Pending = Callable[[], Sequence[Tensor]]
"""Call it to wait for the exchange and get its tensors."""


def gather_sequence(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    """Start turning each `[s, b, ranks, h, d]` into `[ranks * s, b, h, d]`, with the tokens in true order.

    `order` is None where rank r holds the r-th stretch of the sequence.
    """
    return _begin(_gather, _scatter, tensors, group, order)


def scatter_sequence(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    """The inverse of `gather_sequence`."""
    return _begin(_scatter, _gather, tensors, group, order)


def _gather(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    tokens, batch, ranks = tensors[0].shape[:3]
    shapes = [tensor.shape[3:] for tensor in tensors]
    sent = tensors[0].new_empty(ranks, tokens, batch, sum(shape.numel() for shape in shapes))
    for slot, tensor in zip(_slots(sent, shapes), tensors, strict=True):
        slot.copy_(tensor.movedim(2, 0))
    receive = _all_to_all(sent, group)

    def finish() -> list[Tensor]:
        whole = receive().flatten(0, 1)
        return _slots(whole if order is None else whole.index_select(0, order[1]), shapes)

    return finish


def _scatter(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    shapes = [tensor.shape[2:] for tensor in tensors]
    flat = [tensor.flatten(2) for tensor in tensors]
    whole = flat[0].contiguous() if len(flat) == 1 else torch.cat(flat, dim=2)
    sent = whole if order is None else whole.index_select(0, order[0])
    receive = _all_to_all(sent.unflatten(0, (group.size(), -1)), group)
    return lambda: [slot.movedim(0, 2) for slot in _slots(receive(), shapes)]


def _slots(packed: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    parts = packed.split([shape.numel() for shape in shapes], dim=-1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _all_to_all(sent: Tensor, group: dist.ProcessGroup) -> Callable[[], Tensor]:
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(received, sent, group=group, async_op=True)

    def receive() -> Tensor:
        work.wait()
        return received

    return receive


def _begin(
    forward: Callable[..., Pending],
    backward: Callable[..., Pending],
    tensors: Sequence[Tensor],
    group: dist.ProcessGroup,
    order: Order | None,
) -> Pending:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"tensors that travel together need one dtype, got {[t.dtype for t in tensors]}")
    in_flight: list[Pending] = []
    token = _Start.apply(in_flight, lambda parts: forward(parts, group, order), *tensors)
    return lambda: _Wait.apply(in_flight, lambda parts: backward(parts, group, order), token)


class _Start(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in_flight: list[Pending], start: Callable[..., Pending], *tensors: Tensor) -> Tensor:
        ctx.in_flight = in_flight
        in_flight.append(start(tensors))
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.in_flight.pop()()


class _Wait(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, in_flight: list[Pending], reverse: Callable[..., Pending], _: Tensor) -> Any:
        ctx.in_flight, ctx.reverse = in_flight, reverse
        return tuple(in_flight.pop()())

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.in_flight.append(ctx.reverse(gradients))
        return None, None, gradients[0].new_empty(0)
