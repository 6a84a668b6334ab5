"""SwiGLU experts in FP8 on tokens that nobody has sorted. Each row is gathered as it is quantized."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.fp8.operands import Operand
from yunmo_megatron.fp8.projection import Projection, expert_projections
from yunmo_megatron.fp8.quantizer import Quantizer
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Gathered, Swiglu, SwigluGradient
from yunmo_megatron.fused.routing import Routing


def routed_experts(
    x: Tensor,
    factors: Tensor,
    gates_and_ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    routing: Routing,
    quantizer: Quantizer,
    *,
    replay: bool = False,
    exclusive: bool = False,
    notify: bool = True,
) -> Tensor:
    """`swiglu_experts` on the rows of `x` that `routing` names, with each result added to the row that it came from.

    The backward pass keeps gate and up. Where tokens go to several experts it also keeps `x`, and else its transpose
    in FP8. All else is quantized again, which gives the same bits.

    Args:
        x: `[rows, hidden]`. The result has the same shape.
        factors: `[routed rows]`: the routing weights.
        routing: It must have `sources`.
        replay: Where `x` is kept, compute gate and up again from it, rather than keep them too.
    """
    if routing.sources is None:
        raise ValueError("these rows are sorted already: use swiglu_experts")
    counts = routing.ends.diff(prepend=routing.ends.new_zeros(1))
    rows = Rows.counted(counts, len(factors), x.device)
    first, second, in_graph = expert_projections(quantizer, x, gates_and_ups, downs, rows, exclusive, notify)
    layer = _Layer(first, second, routing.sources, routing.summed, replay and routing.summed)
    return _Routed.apply(x, factors, layer, *in_graph)


class _Layer(NamedTuple):
    first: Projection
    second: Projection
    sources: Tensor
    keeps_x: bool
    replays: bool

    def gate_and_up(self, x: Tensor, *, with_transpose: bool = False) -> tuple[Tensor, list[Tensor]]:
        operand, saved = self.first.quantize_input(Gathered(x, self.sources), save=with_transpose)
        return self.first.forward(operand, trim=False), saved

    def summed(self, routed: Tensor, rows: int) -> Tensor:
        return self.first.operations.sum_rows(routed, self.sources, rows)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    layer: _Layer


class _Routed(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, factors: Tensor, layer: _Layer, *in_graph: Tensor) -> Tensor:
        gate_up, transposed = layer.gate_and_up(x, with_transpose=not layer.keeps_x)
        activation, _ = layer.second.quantize_input(Swiglu(gate_up, factors), save=False)
        ctx.layer = layer
        ctx.save_for_backward(factors, None if layer.replays else gate_up, *([x] if layer.keeps_x else transposed))  # type: ignore[arg-type]
        del gate_up
        return layer.summed(layer.second.forward(activation, trim=True), len(x))

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        """Each operand is freed after its product, since together they take several times the layer's input."""
        (factors, gate_up, *kept), layer = ctx.saved_tensors, ctx.layer
        first, second = layer.first, layer.second
        dfirsts: Sequence[Tensor | None] = [None] * len(first.weights)
        ddowns = dfirsts
        if layer.replays:
            gate_up, _ = layer.gate_and_up(kept[0])
        plain, transposed = second.quantize_gradient(Gathered(dout, layer.sources))
        if transposed:
            ddowns = second.weight_gradients(transposed, second.transposed_input(Swiglu(gate_up, factors)))
        del transposed
        dactivation = second.input_gradient(plain, trim=False)
        del plain
        dfactors = factors.new_empty(len(factors), dtype=torch.float32)
        plain, transposed = first.quantize_gradient(SwigluGradient(gate_up, factors, dactivation, dfactors))
        del dactivation, gate_up
        if transposed and layer.keeps_x:
            dfirsts = first.weight_gradients(transposed, first.transposed_input(Gathered(kept[0], layer.sources)))
        elif transposed:
            dfirsts = first.weight_gradients(transposed, Operand(kept[0], kept[1], transposed.granularity))
        del transposed
        dx = layer.summed(first.input_gradient(plain, trim=True), len(dout))
        return (dx, dfactors, None, *dfirsts, *ddowns)[: len(ctx.needs_input_grad)]
