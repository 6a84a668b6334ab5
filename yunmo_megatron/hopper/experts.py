"""All of a rank's SwiGLU experts as grouped products, with the gather, the activation and the routing weights inside.

The weights are read where they lie, and nothing waits for the host. A routed row is one token as one expert sees it.
Of each the backward pass keeps gate and up only: neither a copy of the token, nor the activation, nor the output.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from triton.experimental.gluon import language as gl

from yunmo_megatron.fused.routing import Routing
from yunmo_megatron.fused.rows import add_rows
from yunmo_megatron.hopper.expert_epilogues import activate, differentiate, store
from yunmo_megatron.hopper.expert_gradients import add_weight_gradients
from yunmo_megatron.hopper.groups import Groups, Matrices
from yunmo_megatron.hopper.product import grouped_product
from yunmo_megatron.hopper.shared import packed
from yunmo_megatron.memory.gradients import WeightGradient, stay_out_of_graph


def swiglu_experts(
    x: Tensor,
    factors: Tensor,
    gates_and_ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    routing: Routing,
    *,
    chunk_rows: int = 0,
    replay: bool = False,
    notify: bool = True,
) -> Tensor:
    """For each row of `x`, the sum of `factor * (silu(x @ gate.T) * (x @ up.T)) @ down.T` over its experts.

    Nothing else may contribute to the weights' gradients: see `exclusive` in `WeightGradient.finish`.

    Args:
        x: `[rows, hidden]`, not empty. The result has the same shape. All widths must be multiples of 64.
        factors: `[routed rows]`: the routing weights.
        gates_and_ups: For each expert `[2 * width, hidden]`: all rows of the gate, then all of the up projection.
        downs: For each expert `[hidden, width]`.
        routing: Which rows go where.
        chunk_rows: If not 0, the most routed rows that are worked on at once.
        replay: Compute gate and up again in the backward pass, rather than keep them.
        notify: As for `grouped_linear`.
    """
    weights, total = [*gates_and_ups, *downs], len(factors)
    direct = stay_out_of_graph(weights, x, notify=notify)
    chunks = [range(start, min(total, start + (chunk_rows or total))) for start in range(0, total, chunk_rows or total)]
    layer = _Layer(weights, routing, [(rows, Groups.within(routing.ends, rows)) for rows in chunks], replay)
    return _Experts.apply(packed(x), factors.float().contiguous(), layer, *(() if direct else weights))


class _Layer(NamedTuple):
    weights: list[Tensor]
    """They bypass `save_for_backward`: under a checkpoint they would come back without `main_grad`."""
    routing: Routing
    chunks: list[tuple[range, Groups]]
    replay: bool

    def matrices(self) -> tuple[Matrices, Matrices]:
        experts = len(self.weights) // 2
        return Matrices.of(self.weights[:experts]), Matrices.of(self.weights[experts:])

    def rows_of(self, x: Tensor, rows: range) -> tuple[Tensor, Tensor | None]:
        """The matrix and the index that give these routed rows of `x`."""
        part, sources = slice(rows.start, rows.stop), self.routing.sources
        return (x[part], None) if sources is None else (x, sources[part])

    def new_result(self, x: Tensor) -> Tensor:
        several = self.routing.summed and len(self.chunks) > 1
        return torch.zeros_like(x, dtype=torch.float32) if several else torch.empty_like(x)

    def multiply_into(
        self, result: Tensor, left: Tensor, right: Matrices, transposed: bool, rows: range, groups: Groups
    ) -> None:
        """Multiply routed rows by their experts' matrices, and put or add each where its token is in `result`."""
        (target, sources), summed = self.rows_of(result, rows), self.routing.summed
        out = left.new_empty(len(rows), result.shape[1]) if summed else target
        arguments = out, None if summed else sources, gl.constexpr(result.shape[1])
        grouped_product(left, None, right, "transposed" if transposed else "plain", groups, store, arguments)
        if summed and sources is not None:
            add_rows(result, out, sources, keep=len(self.chunks) > 1)

    def first_product(
        self, x: Tensor, factors: Tensor, first: Matrices, rows: range, groups: Groups, keep: bool
    ) -> tuple[Tensor | None, Tensor]:
        """Gate and up, if they are to be kept, and the weighted activation."""
        width = first.shape[0] // 2
        gate_up, activation = x.new_empty(len(rows), 2 * width) if keep else None, x.new_empty(len(rows), width)
        arguments = factors[rows.start :], gate_up, activation, gl.constexpr(width)
        grouped_product(*self.rows_of(x, rows), first, "halves", groups, activate, arguments)
        return gate_up, activation


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    layer: _Layer


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, factors: Tensor, layer: _Layer, *in_graph: Tensor) -> Tensor:
        (first, second), result, kept = layer.matrices(), layer.new_result(x), []
        for rows, groups in layer.chunks:
            gate_up, activation = layer.first_product(x, factors, first, rows, groups, not layer.replay)
            layer.multiply_into(result, activation, second, True, rows, groups)
            kept += [] if gate_up is None else [gate_up]
        ctx.layer = layer
        ctx.save_for_backward(x, factors, *kept)
        return result.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        (x, factors, *kept), layer, dout = ctx.saved_tensors, ctx.layer, packed(dout)
        (first, second), dx, experts = layer.matrices(), layer.new_result(x), len(layer.weights) // 2
        gradients, width = [WeightGradient(weight) for weight in layer.weights], second.shape[1]
        first_totals, second_totals = _totals(gradients[:experts]), _totals(gradients[experts:])
        dfactors = factors.new_zeros(len(factors), -(-width // 256))
        for index, (rows, groups) in enumerate(layer.chunks):
            gate_up = kept[index] if kept else layer.first_product(x, factors, first, rows, groups, True)[0]
            dgate_up, activation = x.new_empty(len(rows), 2 * width), x.new_empty(len(rows), width)
            (tokens, sources), (dtokens, _) = layer.rows_of(x, rows), layer.rows_of(dout, rows)
            arguments = (
                factors[rows.start :],
                gate_up,
                dgate_up,
                activation,
                dfactors[rows.start :],
                gl.constexpr(width),
            )
            grouped_product(dtokens, sources, second, "plain", groups, differentiate, arguments)
            if second_totals:
                add_weight_gradients(second_totals, dtokens, activation, groups.edges, (sources, None))
            del arguments, gate_up, activation
            if first_totals:
                add_weight_gradients(first_totals, dgate_up, tokens, groups.edges, (None, sources))
            layer.multiply_into(dx, dgate_up, first, False, rows, groups)
        wanted = zip(gradients, ctx.needs_input_grad[3:], strict=False)
        dweights = (gradient.finish(exclusive=True) if needed else None for gradient, needed in wanted)
        return dx.to(x.dtype), dfactors.sum(1), None, *dweights


def _totals(gradients: Sequence[WeightGradient]) -> list[Tensor]:
    """The buffers that one launch adds to; none if all of these weights are frozen."""
    return [each.total for each in gradients] if any(each.weight.requires_grad for each in gradients) else []
