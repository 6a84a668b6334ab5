"""The all-to-all of Ulysses: from a shard of the tokens with all heads to all tokens with a shard of the heads.

Several tensors can share one collective. Starting an exchange and waiting for it are separate autograd nodes, so
computation between the two overlaps the communication, in the backward pass as well.
"""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx

from yunmo_megatron.sequence.zigzag import Order

Pending = Callable[[], Sequence[Tensor]]
"""An exchange in flight. Call it once to wait for the exchange and get its tensors."""


def gather_sequence(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    """Start a differentiable all-to-all that gives each rank the whole sequence for its share of the heads.

    Args:
        tensors: Each `[s, b, ranks, h, d]`: this rank's `s` tokens, with the heads grouped by the rank that gets
            them. All have one dtype; `h` and `d` may differ between them.
        group: The ranks that share the sequence.
        order: From `zigzag_order`, or None if rank r holds the r-th contiguous part of the sequence.

    Returns:
        A function that waits, and returns each tensor as `[ranks * s, b, h, d]` with its tokens in sequence order.
    """
    return _start_exchange(_gather, _scatter, tensors, group, order)


def scatter_sequence(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    """Start the inverse of `gather_sequence`, which gives each rank all heads for its share of the tokens.

    Args:
        tensors: Each `[ranks * s, b, h, d]`, all of one dtype.
        group: The ranks that share the sequence.
        order: As for `gather_sequence`.

    Returns:
        A function that waits, and returns each tensor as `[s, b, ranks, h, d]`.
    """
    return _start_exchange(_scatter, _gather, tensors, group, order)


def _gather(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    tokens, batch, ranks = tensors[0].shape[:3]
    shapes = [tensor.shape[3:] for tensor in tensors]
    sent = tensors[0].new_empty(ranks, tokens, batch, sum(shape.numel() for shape in shapes))
    for slot, tensor in zip(_unpack(sent, shapes), tensors, strict=True):
        slot.copy_(tensor.movedim(2, 0))
    receive = _all_to_all(sent, group)

    def finish() -> list[Tensor]:
        whole = receive().flatten(0, 1)
        return _unpack(whole if order is None else whole.index_select(0, order[1]), shapes)

    return finish


def _scatter(tensors: Sequence[Tensor], group: dist.ProcessGroup, order: Order | None) -> Pending:
    shapes = [tensor.shape[2:] for tensor in tensors]
    flat = [tensor.flatten(2) for tensor in tensors]
    whole = flat[0].contiguous() if len(flat) == 1 else torch.cat(flat, dim=2)
    sent = whole if order is None else whole.index_select(0, order[0])
    receive = _all_to_all(sent.unflatten(0, (group.size(), -1)), group)
    return lambda: [slot.movedim(0, 2) for slot in _unpack(receive(), shapes)]


def _unpack(packed: Tensor, shapes: Sequence[torch.Size]) -> list[Tensor]:
    """Views of the tensors that lie side by side in the last dimension of `packed`."""
    parts = packed.split([shape.numel() for shape in shapes], dim=-1)
    return [part.unflatten(-1, shape) for part, shape in zip(parts, shapes, strict=True)]


def _all_to_all(sent: Tensor, group: dist.ProcessGroup) -> Callable[[], Tensor]:
    received = torch.empty_like(sent)
    work = dist.all_to_all_single(received, sent, group=group, async_op=True)

    def receive() -> Tensor:
        work.wait()
        return received

    return receive


def _start_exchange(
    forward: Callable[..., Pending],
    backward: Callable[..., Pending],
    tensors: Sequence[Tensor],
    group: dist.ProcessGroup,
    order: Order | None,
) -> Pending:
    if len({tensor.dtype for tensor in tensors}) > 1:
        raise TypeError(f"tensors that share an all-to-all must have one dtype, got {[t.dtype for t in tensors]}")
    in_flight: list[Pending] = []
    link = _StartExchange.apply(in_flight, lambda parts: forward(parts, group, order), *tensors)
    return lambda: _WaitForExchange.apply(in_flight, lambda parts: backward(parts, group, order), link)


class _ExchangeContext(FunctionCtx):
    in_flight: list[Pending]
    """Holds the running exchange. The two autograd nodes share this list."""
    reverse: Callable[..., Pending]
    """Starts the opposite exchange, for the gradients."""


class _StartExchange(torch.autograd.Function):
    """Starts the exchange, and waits for the gradients' exchange. Its empty output only links the two nodes."""

    @staticmethod
    def forward(
        ctx: _ExchangeContext, in_flight: list[Pending], start: Callable[..., Pending], *tensors: Tensor
    ) -> Tensor:
        ctx.in_flight = in_flight
        in_flight.append(start(tensors))
        return tensors[0].new_empty(0)

    @staticmethod
    def backward(ctx: _ExchangeContext, _: Tensor) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.in_flight.pop()()


class _WaitForExchange(torch.autograd.Function):
    """Waits for the exchange, and starts the gradients' exchange."""

    @staticmethod
    def forward(
        ctx: _ExchangeContext, in_flight: list[Pending], reverse: Callable[..., Pending], _: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.in_flight, ctx.reverse = in_flight, reverse
        return tuple(in_flight.pop()())

    @staticmethod
    def backward(ctx: _ExchangeContext, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        ctx.in_flight.append(ctx.reverse(gradients))
        return None, None, gradients[0].new_empty(0)
