"""Running a computation over a sequence piece by piece, and recomputing the pieces in reverse for the backward pass.

Only the inputs and the state carried between pieces are saved, so activations exist for one piece at a time. The
recomputation of a piece is called its replay.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.memory.checkpoint import Snapshot
from yunmo_megatron.memory.gradients import WeightGradient
from yunmo_megatron.memory.random_state import RandomState

Index = slice | tuple[slice, ...] | None
"""Selects a piece's part of a tensor. None means that the piece does not touch that tensor."""
Tensors = Sequence[Tensor | None]


class Replay(NamedTuple):
    """What the backward pass of one piece gets: the arguments of its `step`, and the gradients of its results."""

    inputs: Tensors
    carried: Tensors
    weights: Tensors
    doutputs: Tensors
    dcarried: Tensors
    destinations: Tensors
    """The buffers for the gradients of `inputs`. Writing a gradient there, and returning that buffer, saves a copy."""


@dataclass(frozen=True)
class Piece:
    """One step of a `serial_scan`, and the parts of the inputs and outputs that belong to it."""

    reads: Sequence[Index]
    """Its part of each input. Together the pieces must read every element of an input exactly once."""
    writes: Sequence[Index]
    """Its part of each output. Together the pieces must write every element of an output exactly once."""
    step: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
    """`(inputs, carried, weights) -> (outputs, carried for the next piece)`. A replay draws the same random numbers."""
    gradients: Callable[[Replay], Tensors] | None = None
    """Replaces the replay of `step`. Returns the gradients of the inputs, the weights and `carried`, in that order."""
    snapshot: Snapshot | None = None
    """Records any random generators that `step` uses besides PyTorch's default ones."""
    revisited: bool = False
    """Whether the backward pass begins by running `step` again, in order and without gradients. That is for a step
    which leaves something for later ones that is too large to keep until then."""


def serial_scan(
    pieces: Sequence[Piece], inputs: Tensors, weights: Tensors, output_shapes: Sequence[Sequence[int]]
) -> tuple[Tensor, ...]:
    """Run `pieces` in order, keeping none of their activations, and return the assembled outputs.

    Args:
        pieces: At least one. The first gets an empty `carried`.
        inputs: The tensors of which each piece reads a part. Any but the first may be None.
        weights: The tensors that every piece gets whole. Each gets its gradient once, summed in fp32.
        output_shapes: The shape of each assembled output.
    """
    link = save_ahead(*inputs)  # the scan would otherwise run a third time
    return _Scan.apply(pieces, output_shapes, link, link.grad_fn, *inputs, *weights)


def save_ahead(*inputs: Tensor | None) -> Tensor:
    """Save an operation's inputs in an autograd node of their own, before the operation starts.

    An enclosing checkpoint stops recomputing at the last saved tensor, so it can then skip the operation. Pass the
    operation the result, and its `grad_fn`, whose `saved_tensors` are the inputs.
    """
    return _SaveInputs.apply(torch.empty(0, requires_grad=True), *inputs)


class _SaveInputsContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


class _SaveInputs(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _SaveInputsContext, link: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)  # type: ignore[arg-type]  # PyTorch accepts None here
        return link.clone()

    @staticmethod
    def backward(ctx: _SaveInputsContext, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _ScanContext(FunctionCtx):
    needs_input_grad: tuple[bool, ...]
    saved_inputs: _SaveInputsContext
    weights: tuple[Tensor, ...]
    autocast: tuple[str, torch.dtype, bool]
    steps: list[tuple[Piece, Tensors, RandomState | None]]
    """Each piece, the state carried into it, and the random state that its replay needs, if any."""


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _ScanContext,
        pieces: Sequence[Piece],
        shapes: Sequence[Sequence[int]],
        _: Tensor,
        saved_inputs: _SaveInputsContext,
        *tensors: Tensor,
    ) -> tuple[Tensor, ...]:
        count = len(pieces[0].reads)
        inputs, weights = tensors[:count], tensors[count:]
        device = inputs[0].device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.saved_inputs, ctx.weights, ctx.steps = saved_inputs, weights, []
        ctx.set_materialize_grads(False)
        outputs: list[Any] = [None] * len(shapes)
        carried: Tensors = ()
        for piece in pieces:
            random_state = None if piece.gradients else RandomState(inputs[0].device, piece.snapshot)
            results, next_carried = piece.step(_select(inputs, piece.reads), carried, weights)
            ctx.steps.append((piece, carried, random_state if random_state and random_state.may_have_moved() else None))
            carried = next_carried
            for slot, (result, index) in enumerate(zip(results, piece.writes, strict=True)):
                if index is not None:
                    if outputs[slot] is None:
                        outputs[slot] = cast(Tensor, result).new_empty(shapes[slot])
                    outputs[slot][index] = result
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: _ScanContext, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.saved_inputs.saved_tensors, ctx.needs_input_grad[4:]
        dinputs = [torch.empty_like(x) if needed else None for x, needed in zip(inputs, wanted, strict=False)]
        accumulators = [
            WeightGradient(weight) if needed else None
            for weight, needed in zip(ctx.weights, wanted[len(inputs) :], strict=True)
        ]
        weights = [
            accumulator.stand_in() if accumulator else weight
            for accumulator, weight in zip(accumulators, ctx.weights, strict=True)
        ]
        for piece, carried, random_state in ctx.steps:
            if piece.revisited:
                with torch.autocast(*ctx.autocast), random_state.rewound() if random_state else nullcontext():
                    piece.step(_select(inputs, piece.reads), carried, ctx.weights)
        dcarried: Tensors = ()
        for piece, carried, random_state in reversed(ctx.steps):
            parts = [_leaf(x, needed) for x, needed in zip(_select(inputs, piece.reads), wanted, strict=False)]
            carried = [_leaf(state, True) for state in carried]
            destinations = _select(dinputs, piece.reads)
            replay = Replay(parts, carried, weights, _select(doutputs, piece.writes), dcarried, destinations)
            if piece.gradients:
                gradients = list(piece.gradients(replay))
            else:
                gradients = _replay_gradients(piece, replay, ctx.autocast, random_state)
            for destination in destinations:
                gradient = gradients.pop(0)
                if destination is not None and destination is not gradient:
                    destination[...] = 0 if gradient is None else gradient
            for accumulator in accumulators:
                gradient = gradients.pop(0)
                if accumulator and gradient is not None:
                    accumulator.total.add_(gradient)
            dcarried = gradients
        return (
            None,
            None,
            None,
            None,
            *dinputs,
            *(accumulator.finish() if accumulator else None for accumulator in accumulators),
        )


def _replay_gradients(
    piece: Piece, replay: Replay, autocast: tuple[str, torch.dtype, bool], random_state: RandomState | None
) -> list[Tensor | None]:
    inputs, carried, weights, doutputs, dcarried, _ = replay
    with torch.enable_grad(), torch.autocast(*autocast), random_state.rewound() if random_state else nullcontext():
        results, next_carried = piece.step(inputs, carried, weights)
    return _gradients([*results, *next_carried[: len(dcarried)]], [*doutputs, *dcarried], [*inputs, *weights, *carried])


def _select(tensors: Tensors, indices: Sequence[Index]) -> list[Tensor | None]:
    return [None if x is None or index is None else x[index] for x, index in zip(tensors, indices, strict=True)]


def _leaf(tensor: Tensor | None, requires_grad: bool) -> Tensor | None:
    return None if tensor is None else tensor.detach().requires_grad_(requires_grad)


def _gradients(outputs: Tensors, doutputs: Tensors, leaves: Tensors) -> list[Tensor | None]:
    """`torch.autograd.grad` that accepts None anywhere, and returns None for a leaf that is absent or unused."""
    pairs = [
        (y, dy) for y, dy in zip(outputs, doutputs, strict=True) if dy is not None and cast(Tensor, y).requires_grad
    ]
    live = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    if not pairs or not live:
        return [None] * len(leaves)
    ys, dys = zip(*pairs, strict=True)
    found = dict(zip(map(id, live), torch.autograd.grad(ys, live, dys, allow_unused=True), strict=True))
    return [found.get(id(leaf)) for leaf in leaves]
