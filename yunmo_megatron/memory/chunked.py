"""A module over stretches of tokens that do not affect one another: feed-forward chunks, or whole documents."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from yunmo_megatron.memory.gradients import WeightGradient
from yunmo_megatron.memory.scan import Piece, Tensors, serial_scan


def chunked_forward(
    module: nn.Module,
    inputs: Sequence[Tensor | None],
    chunks: int | Sequence[slice],
    *,
    serial_backward: bool = True,
    forward: Callable[..., Tensor] | None = None,
) -> Tensor:
    """`module(*inputs)`, computed a chunk of the first dimension at a time. The result is shaped as `inputs[0]`.

    Each of the module's parameters gets its gradient once, summed over the chunks in fp32.

    Args:
        chunks: Rows in a chunk, or the chunks themselves.
        serial_backward: Keep no activations, and replay each chunk in the backward pass.
        forward: `forward(chunk, *inputs)`, which uses the module, to run in place of `module(*inputs)`.
    """
    first = inputs[0]
    assert first is not None
    if isinstance(chunks, int):
        if chunks < 1:
            raise ValueError(f"a chunk must have at least one row, got {chunks}")
        chunks = [slice(start, min(start + chunks, len(first))) for start in range(0, len(first) or 1, chunks)]
    caller = _Caller(module, forward or (lambda _, *parts: module(*parts)))
    parameters = {name: weight for name, weight in caller.named_parameters() if weight.requires_grad}

    def run(chunk: slice, parts: Tensors, weights: Tensors) -> Tensor:
        return torch.func.functional_call(caller, dict(zip(parameters, weights, strict=True)), (chunk, *parts))

    def step(chunk: slice, parts: Tensors, _: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        return [run(chunk, parts, weights)], ()

    if serial_backward or not torch.is_grad_enabled():
        pieces = [Piece([chunk] * len(inputs), [chunk], partial(step, chunk)) for chunk in chunks]
        return serial_scan(pieces, inputs, list(parameters.values()), [first.shape])[0]
    sums = [WeightGradient(weight) for weight in parameters.values()]
    tokens = [_Lend.apply(own.weight, own) for own in sums]
    sizes = [chunk.stop - chunk.start for chunk in chunks]
    parts = zip(*([None] * len(sizes) if x is None else x.split(sizes) for x in inputs), strict=True)
    return torch.cat(
        [
            run(chunk, part, [_borrow(token, own) for token, own in zip(tokens, sums, strict=True)])
            for chunk, part in zip(chunks, parts, strict=True)
        ]
    )


class _Caller(nn.Module):
    """Lets `functional_call` swap a module's parameters around any function that uses it."""

    def __init__(self, module: nn.Module, function: Callable[..., Tensor]) -> None:
        super().__init__()
        self.module, self.function = module, function

    def forward(self, *args: Any) -> Tensor:
        return self.function(*args)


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
