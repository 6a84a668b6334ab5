"""A module over one stretch of tokens at a time: feed-forward chunks, whole documents, or a recurrence's segments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yunmo_megatron.memory.checkpoint import Snapshot
from yunmo_megatron.memory.gradients import WeightGradient
from yunmo_megatron.memory.scan import Piece, Tensors, serial_scan


def chunked_forward(
    module: nn.Module,
    inputs: Sequence[Tensor | None],
    chunks: int | Sequence[slice],
    *,
    serial_backward: bool = True,
    forward: Callable[..., Tensor] | None = None,
    snapshot: Snapshot | None = None,
) -> Tensor:
    """`module(*inputs)`, computed a chunk of the first dimension at a time. The result is shaped as `inputs[0]`.

    Each of the module's parameters gets its gradient once, summed over the chunks in fp32.

    Args:
        chunks: Rows in a chunk, or the chunks themselves.
        serial_backward: Keep no activations, and replay each chunk in the backward pass, with the same dropout.
        forward: `forward(chunk, *inputs)`, which uses the module, to run in place of `module(*inputs)`.
        snapshot: As for `checkpoint`: of any generators that the module draws from besides PyTorch's default ones.
    """
    first = inputs[0]
    assert first is not None
    if isinstance(chunks, int):
        if chunks < 1:
            raise ValueError(f"a chunk must have at least one row, got {chunks}")
        chunks = [slice(start, min(start + chunks, len(first))) for start in range(0, len(first) or 1, chunks)]
    run = forward or (lambda _, *parts: module(*parts))
    if serial_backward or not torch.is_grad_enabled():
        return recurrent_forward(module, inputs, chunks, lambda chunk, _, *parts: (run(chunk, *parts), ()), snapshot)
    caller = _Caller(module, run)
    sums = [WeightGradient(weight) for weight in caller.trained.values()]
    tokens = [_Lend.apply(own.weight, own) for own in sums]
    sizes = [chunk.stop - chunk.start for chunk in chunks]
    parts = zip(*([None] * len(sizes) if x is None else x.split(sizes) for x in inputs), strict=True)
    return torch.cat(
        [
            caller.with_weights([_borrow(token, own) for token, own in zip(tokens, sums, strict=True)], chunk, *part)
            for chunk, part in zip(chunks, parts, strict=True)
        ]
    )


def recurrent_forward(
    module: nn.Module,
    inputs: Tensors,
    chunks: Sequence[slice],
    forward: Callable[..., tuple[Tensor, Tensors]],
    snapshot: Snapshot | None = None,
) -> Tensor:
    """The serial form of `chunked_forward`, for chunks that hand tensors on.

    `forward(chunk, carried, *inputs)` gives its output and what the next chunk gets as `carried`; the first gets none.
    """
    caller = _Caller(module, forward)

    def step(chunk: slice, parts: Tensors, carried: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        out, handed_on = caller.with_weights(weights, chunk, carried, *parts)
        return [out], handed_on

    pieces = [Piece([chunk] * len(inputs), [chunk], partial(step, chunk), snapshot=snapshot) for chunk in chunks]
    return serial_scan(pieces, inputs, list(caller.trained.values()), [inputs[0].shape])[0]


class _Caller(nn.Module):
    """Lets `functional_call` swap a module's parameters around any function that uses it."""

    def __init__(self, module: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.module, self.function = module, function
        self.trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def forward(self, *args: Any) -> Any:
        return self.function(*args)

    def with_weights(self, weights: Tensors, *args: Any) -> Any:
        """The function's result, with `weights` in the place of those in `trained`."""
        return torch.func.functional_call(self, dict(zip(self.trained, weights, strict=True)), args)


def _borrow(token: Tensor, own: WeightGradient) -> Tensor:
    alias = _Borrow.apply(token, own)
    if hasattr(own.weight, "main_grad"):
        alias.main_grad = own.total
    return alias


class _Lend(torch.autograd.Function):
    """Left to itself, autograd would sum the chunks' gradients in the weight's own precision."""

    @staticmethod
    def forward(ctx: Any, weight: Tensor, own: WeightGradient) -> Tensor:
        ctx.own = own
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.own.finish(), None


class _Borrow(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, own: WeightGradient) -> Tensor:
        ctx.own = own
        ctx.set_materialize_grads(False)
        return own.weight.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor, None]:
        if gradient is not None:
            ctx.own.total.add_(gradient)
        return ctx.own.weight.new_empty(0), None
