"""Run a step over pieces of a sequence, and replay the pieces last to first for the backward pass.

Only the inputs, and what each piece hands to the next, are kept; so the working set is one piece's.
"""

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from yunmo_megatron.memory.checkpoint import Snapshot
from yunmo_megatron.memory.gradients import WeightGradient
from yunmo_megatron.memory.random_state import RandomState

Index = slice | tuple[slice, ...] | None
Tensors = Sequence[Any]
"""Tensors, of which some may be None."""


class Replay(NamedTuple):
    """The arguments of one piece's step, and the gradients of its results."""

    inputs: Tensors
    carried: Tensors
    weights: Tensors
    doutputs: Tensors
    dcarried: Tensors
    destinations: Tensors
    """Where the inputs' gradients end up. One that is returned in its place is not copied."""


@dataclass(frozen=True)
class Piece:
    reads: Sequence[Index]
    """Its part of each input, or None. Together the pieces read each input exactly once."""
    writes: Sequence[Index]
    """Likewise for the outputs."""
    step: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
    """`(inputs, carried, weights) -> (outputs, carried)`. Its replay draws the same random numbers."""
    gradients: Callable[[Replay], Tensors] | None = None
    """In place of running `step` again: the gradients of the inputs, then of the weights, then of what was carried."""
    snapshot: Snapshot | None = None
    """Of any generators that `step` draws from besides PyTorch's default ones."""


def serial_scan(
    pieces: Sequence[Piece], inputs: Tensors, weights: Tensors, output_shapes: Sequence[Sequence[int]]
) -> tuple[Tensor, ...]:
    """The outputs, pieced together. Each weight gets its gradient once, summed over the pieces in fp32."""
    # A node of its own saves the inputs. An enclosing checkpoint stops recomputing at the last saved tensor,
    # which then comes before the scan: a layer that replays itself is not run a third time.
    token = _Keep.apply(torch.empty(0, requires_grad=True), *inputs)
    return _Scan.apply(pieces, output_shapes, token, token.grad_fn, *inputs, *weights)


class _Keep(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, token: Tensor, *inputs: Tensor | None) -> Tensor:
        ctx.save_for_backward(*inputs)
        return token.clone()

    @staticmethod
    def backward(ctx: Any, _: Tensor) -> tuple[None, ...]:
        return (None,) * len(ctx.needs_input_grad)


class _Scan(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, pieces: Sequence[Piece], shapes: Sequence[Sequence[int]], _: Tensor, keeper: Any, *tensors: Any
    ) -> tuple[Tensor, ...]:
        count = len(pieces[0].reads)
        inputs, weights = tensors[:count], tensors[count:]
        device = inputs[0].device.type
        ctx.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)
        ctx.keeper, ctx.weights, ctx.steps = keeper, weights, []
        ctx.set_materialize_grads(False)
        outputs: list[Any] = [None] * len(shapes)
        carried: Tensors = ()
        for piece in pieces:
            random = None if piece.gradients else RandomState(inputs[0].device, piece.snapshot)
            results, handed_on = piece.step(_select(inputs, piece.reads), carried, weights)
            ctx.steps.append((piece, carried, random if random and random.may_have_moved() else None))
            carried = handed_on
            for slot, (result, index) in enumerate(zip(results, piece.writes, strict=True)):
                if index is not None:
                    if outputs[slot] is None:
                        outputs[slot] = result.new_empty(shapes[slot])
                    outputs[slot][index] = result
        return tuple(outputs)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *doutputs: Tensor | None) -> tuple[Tensor | None, ...]:
        inputs, wanted = ctx.keeper.saved_tensors, ctx.needs_input_grad[4:]
        dinputs = [torch.empty_like(x) if needed else None for x, needed in zip(inputs, wanted, strict=False)]
        sums = [
            WeightGradient(weight) if needed else None
            for weight, needed in zip(ctx.weights, wanted[len(inputs) :], strict=True)
        ]
        weights = [own.stand_in() if own else weight for own, weight in zip(sums, ctx.weights, strict=True)]
        dcarried: Tensors = ()
        for piece, carried, random in reversed(ctx.steps):
            parts = [_leaf(x, needed) for x, needed in zip(_select(inputs, piece.reads), wanted, strict=False)]
            carried = [_leaf(state, True) for state in carried]
            destinations = _select(dinputs, piece.reads)
            replay = Replay(parts, carried, weights, _select(doutputs, piece.writes), dcarried, destinations)
            if piece.gradients:
                gradients = list(piece.gradients(replay))
            else:
                gradients = _run_again(piece, replay, ctx.autocast, random)
            for destination in destinations:
                gradient = gradients.pop(0)
                if destination is not None and destination is not gradient:
                    destination[...] = 0 if gradient is None else gradient
            for own in sums:
                gradient = gradients.pop(0)
                if own and gradient is not None:
                    own.total.add_(gradient)
            dcarried = gradients
        return None, None, None, None, *dinputs, *(own.finish() if own else None for own in sums)


def _run_again(piece: Piece, replay: Replay, autocast: Any, random: RandomState | None) -> list[Any]:
    inputs, carried, weights, doutputs, dcarried, _ = replay
    with torch.enable_grad(), torch.autocast(*autocast), random.rewound() if random else nullcontext():
        results, handed_on = piece.step(inputs, carried, weights)
    return _gradients([*results, *handed_on[: len(dcarried)]], [*doutputs, *dcarried], [*inputs, *weights, *carried])


def _select(tensors: Tensors, indices: Sequence[Index]) -> list[Any]:
    return [None if x is None or index is None else x[index] for x, index in zip(tensors, indices, strict=True)]


def _leaf(tensor: Tensor | None, requires_grad: bool) -> Tensor | None:
    return None if tensor is None else tensor.detach().requires_grad_(requires_grad)


def _gradients(outputs: Tensors, doutputs: Tensors, leaves: Tensors) -> list[Any]:
    """`torch.autograd.grad`, with None wherever something is absent or takes no part."""
    pairs = [(y, dy) for y, dy in zip(outputs, doutputs, strict=True) if dy is not None and y.requires_grad]
    live = [leaf for leaf in leaves if leaf is not None and leaf.requires_grad]
    if not pairs or not live:
        return [None] * len(leaves)
    ys, dys = zip(*pairs, strict=True)
    found = dict(zip(map(id, live), torch.autograd.grad(ys, live, dys, allow_unused=True), strict=True))
    return [found.get(id(leaf)) for leaf in leaves]
