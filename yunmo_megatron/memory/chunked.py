"""Running a module on one chunk of tokens at a time: a feed-forward block, whole documents, or recurrent segments."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx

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
    revisited: Sequence[slice] = (),
) -> Tensor:
    """`module(*inputs)`, computed one chunk of tokens at a time. The result must be shaped like `inputs[0]`.

    The module must not mix tokens of different chunks. Each parameter gets its gradient once, summed over the chunks
    in fp32.

    Args:
        module: The module, whose parameters get the gradients.
        inputs: Each `[tokens, ...]`. Any but the first may be None.
        chunks: The number of tokens in a chunk, or consecutive slices that cover all tokens.
        serial_backward: Keep no activations, and recompute each chunk in the backward pass, with the same dropout.
            If False, activations are kept, and only the temporary memory shrinks.
        forward: Called as `forward(chunk, *inputs)` in place of `module(*inputs)`, where `chunk` is the slice and
            the inputs are already sliced.
        snapshot: Records any random generators that the module uses besides PyTorch's default ones.
        revisited: The chunks that are `Piece.revisited`.
    """
    first = inputs[0]
    assert first is not None
    if isinstance(chunks, int):
        if chunks < 1:
            raise ValueError(f"a chunk must have at least one row, got {chunks}")
        chunks = [slice(start, min(start + chunks, len(first))) for start in range(0, len(first) or 1, chunks)]
    run = forward or (lambda _, *parts: module(*parts))
    if serial_backward or not torch.is_grad_enabled():
        return recurrent_forward(module, inputs, chunks, lambda at, _, *xs: (run(at, *xs), ()), snapshot, revisited)
    caller = _Caller(module, run)
    accumulators = [WeightGradient(weight) for weight in caller.trained.values()]
    links = [_DeliverGradient.apply(accumulator.weight, accumulator) for accumulator in accumulators]
    sizes = [chunk.stop - chunk.start for chunk in chunks]
    parts = zip(*([None] * len(sizes) if x is None else x.split(sizes) for x in inputs), strict=True)
    return torch.cat(
        [
            caller.with_weights(
                [_weight_for_chunk(link, accumulator) for link, accumulator in zip(links, accumulators, strict=True)],
                chunk,
                *part,
            )
            for chunk, part in zip(chunks, parts, strict=True)
        ]
    )


def recurrent_forward(
    module: nn.Module,
    inputs: Tensors,
    chunks: Sequence[slice],
    forward: Callable[..., tuple[Tensor, Tensors]],
    snapshot: Snapshot | None = None,
    revisited: Sequence[slice] = (),
) -> Tensor:
    """Like `chunked_forward` with `serial_backward`, for a module that carries state from each chunk to the next.

    Args:
        module: The module, whose parameters get the gradients.
        inputs: Each `[tokens, ...]`. Any but the first may be None. The result must be shaped like the first.
        chunks: Consecutive slices that cover all tokens.
        forward: Called as `forward(chunk, carried, *inputs)`, with the inputs already sliced. It returns the
            chunk's output, and the tensors that the next chunk gets as `carried`. The first chunk gets none.
        snapshot: Records any random generators that the module uses besides PyTorch's default ones.
        revisited: The chunks that are `Piece.revisited`.
    """
    caller = _Caller(module, forward)

    def step(chunk: slice, parts: Tensors, carried: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        out, next_carried = caller.with_weights(weights, chunk, carried, *parts)
        return [out], next_carried

    pieces = [
        Piece([chunk] * len(inputs), [chunk], partial(step, chunk), snapshot=snapshot, revisited=chunk in revisited)
        for chunk in chunks
    ]
    return serial_scan(pieces, inputs, list(caller.trained.values()), [cast(Tensor, inputs[0]).shape])[0]


class _Caller[T](nn.Module):
    """Lets `functional_call` swap a module's parameters around any function that uses it."""

    def __init__(self, module: nn.Module, function: Callable[..., T]) -> None:
        super().__init__()
        self.module, self.function = module, function
        self.trained = {name: weight for name, weight in self.named_parameters() if weight.requires_grad}

    def forward(self, *args: object) -> T:
        return self.function(*args)

    def with_weights(self, weights: Tensors, *args: object) -> T:
        """The function's result, with `weights` in the place of those in `trained`."""
        return torch.func.functional_call(
            self, dict(zip(self.trained, cast("Sequence[Tensor]", weights), strict=True)), args
        )


def _weight_for_chunk(link: Tensor, accumulator: WeightGradient) -> Tensor:
    """An alias of the weight whose gradient goes to `accumulator`: autograd would sum in the weight's precision."""
    alias = _AccumulateGradient.apply(link, accumulator)
    if hasattr(accumulator.weight, "main_grad"):
        alias.main_grad = accumulator.total
    return alias


class _AccumulatorContext(FunctionCtx):
    accumulator: WeightGradient


class _DeliverGradient(torch.autograd.Function):
    """Gives autograd the weight's summed gradient. Its empty output makes this wait for every chunk's backward pass."""

    @staticmethod
    def forward(ctx: _AccumulatorContext, weight: Tensor, accumulator: WeightGradient) -> Tensor:
        ctx.accumulator = accumulator
        return weight.new_empty(0)

    @staticmethod
    def backward(ctx: _AccumulatorContext, _: Tensor) -> tuple[Tensor | None, None]:
        return ctx.accumulator.finish(), None


class _AccumulateGradient(torch.autograd.Function):
    """Passes the weight to one chunk, and adds that chunk's gradient to the sum."""

    @staticmethod
    def forward(ctx: _AccumulatorContext, link: Tensor, accumulator: WeightGradient) -> Tensor:
        ctx.accumulator = accumulator
        ctx.set_materialize_grads(False)
        return accumulator.weight.detach()

    @staticmethod
    def backward(ctx: _AccumulatorContext, gradient: Tensor | None) -> tuple[Tensor, None]:
        if gradient is not None:
            ctx.accumulator.total.add_(gradient)
        return ctx.accumulator.weight.new_empty(0), None
