"""Several bias-free projections of one input, with no copies and no separate gradient sums."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from yunmo_megatron.memory.gradients import WeightGradient, add_product


def project(x: Tensor, weights: Sequence[Tensor], parts: Sequence[int] | None = None) -> tuple[Tensor, ...]:
    """`x @ weight.T` for each weight; `parts[i]` splits the rows of weight i into that many contiguous results.

    The weights must get gradients only through this package (see `WeightGradient.finish`).
    """
    return _Project.apply(x, parts or [1] * len(weights), *weights)


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, parts: Sequence[int], *weights: Tensor) -> tuple[Tensor, ...]:
        # Not saved as tensors: a checkpoint would hand back copies without their `main_grad`.
        ctx.weights, ctx.parts = weights, parts
        ctx.save_for_backward(x)
        pieces = [piece for weight, count in zip(weights, parts, strict=True) for piece in weight.chunk(count)]
        return tuple(torch.nn.functional.linear(x, piece) for piece in pieces)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *douts: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        rows, remaining = x.flatten(0, -2), iter(douts)
        dx, dweights = None, []
        for weight, count, wanted in zip(ctx.weights, ctx.parts, ctx.needs_input_grad[2:], strict=True):
            gradient = WeightGradient(weight)
            for index, piece in enumerate(weight.chunk(count)):
                dout = next(remaining).flatten(0, -2)
                dx = dout @ piece if dx is None else dx.addmm_(dout, piece)
                if wanted:
                    add_product(gradient.total.chunk(count)[index], dout.T, rows)
            dweights.append(gradient.finish(exclusive=True) if wanted else None)
        assert dx is not None
        return dx.view_as(x), None, *dweights
