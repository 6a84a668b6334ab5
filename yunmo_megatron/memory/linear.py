"""Several bias-free linear projections of one input, with weight gradients added straight to their fp32 buffers."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.memory.gradients import WeightGradient, add_product


def project(
    x: Tensor, weights: Sequence[Tensor], parts: Sequence[int | Sequence[int]] | None = None
) -> tuple[Tensor, ...]:
    """`x @ weight.T` for each weight, as a flat tuple of contiguous tensors `[..., features]`.

    Every other use of the weights must also add to `main_grad` itself: see `exclusive` in `WeightGradient.finish`.

    Args:
        x: `[..., in_features]`.
        weights: Each `[out_features, in_features]`.
        parts: For each weight, the number of equal results into which its output features are split, or their sizes.
            A fused QKV weight with 3 parts gives Q, K and V without the copies that a later split would need.
    """
    pairs = zip(weights, parts or [1] * len(weights), strict=True)
    sizes = [[len(weight) // own] * own if isinstance(own, int) else list(own) for weight, own in pairs]
    return _Project.apply(x, sizes, *weights)


class _ProjectContext(FunctionCtx):
    saved_tensors: tuple[Tensor]
    needs_input_grad: tuple[bool, ...]
    weights: tuple[Tensor, ...]
    parts: Sequence[list[int]]


class _Project(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _ProjectContext, x: Tensor, parts: Sequence[list[int]], *weights: Tensor) -> tuple[Tensor, ...]:
        # The weights bypass `save_for_backward`: under a checkpoint they would come back without `main_grad`.
        ctx.weights, ctx.parts = weights, parts
        ctx.save_for_backward(x)
        pieces = [piece for weight, sizes in zip(weights, parts, strict=True) for piece in weight.split(sizes)]
        return tuple(torch.nn.functional.linear(x, piece) for piece in pieces)

    @staticmethod
    @once_differentiable
    def backward(ctx: _ProjectContext, *douts: Tensor) -> tuple[Tensor | None, ...]:
        (x,) = ctx.saved_tensors
        rows, remaining = x.flatten(0, -2), iter(douts)
        dx, dweights = None, []
        for weight, sizes, wanted in zip(ctx.weights, ctx.parts, ctx.needs_input_grad[2:], strict=True):
            gradient = WeightGradient(weight)
            for index, piece in enumerate(weight.split(sizes)):
                dout = next(remaining).flatten(0, -2)
                dx = dout @ piece if dx is None else dx.addmm_(dout, piece)
                if wanted:
                    add_product(gradient.total.split(sizes)[index], dout.T, rows)
            dweights.append(gradient.finish(exclusive=True) if wanted else None)
        assert dx is not None
        return dx.view_as(x), None, *dweights
