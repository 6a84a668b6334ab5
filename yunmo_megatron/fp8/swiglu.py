"""SwiGLU blocks and experts in FP8. The activation and its gradient are computed as they are quantized."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.fp8.exchange import Exchange
from yunmo_megatron.fp8.linear import ALONE, finish_output, token_rows
from yunmo_megatron.fp8.norm import input_source
from yunmo_megatron.fp8.projection import Projection, as_source, expert_projections
from yunmo_megatron.fp8.quantizer import Quantizer
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Swiglu, SwigluGradient


def swiglu_block(
    x: Tensor,
    gate_and_up: Tensor,
    down: Tensor,
    quantizer: Quantizer,
    *,
    factors: Tensor | None = None,
    exchange: Exchange = ALONE,
    exclusive: bool = False,
) -> Tensor:
    """`(silu(x @ gate.T) * (x @ up.T) * factors) @ down.T`.

    Args:
        x: `[tokens, ..., hidden]`.
        gate_and_up: `[2 * width, hidden]`: all rows of the gate, then all of the up projection.
        down: `[hidden, width]`.
        factors: `[tokens]`, for `x` of `[tokens, hidden]`: a router's weights.
        exchange: As for `linear`: that of the input before the first product, and of the output after the second.
        exclusive: As in `WeightGradient.finish`.
    """
    rows = token_rows(x, exchange)
    _check_shapes(x, gate_and_up, down, factors, rows)
    first, second = (Projection(quantizer, [w], rows, parts, exclusive) for w, parts in ((gate_and_up, 2), (down, 1)))
    return _Swiglu.apply(x, factors, first, second, exchange, gate_and_up, down)


def swiglu_experts(
    x: Tensor,
    gates_and_ups: Sequence[Tensor],
    downs: Sequence[Tensor],
    counts: Tensor,
    quantizer: Quantizer,
    *,
    factors: Tensor | None = None,
    exclusive: bool = False,
    notify: bool = True,
) -> Tensor:
    """`swiglu_block` for each expert's tokens, in one launch for each product.

    Args:
        x: `[tokens, hidden]`, sorted by expert.
        gates_and_ups: Each expert's first weight.
        downs: Each expert's second weight.
        counts: `[experts]`: the tokens of each, which may be none. On the host, or on the device, where nothing
            checks that they add up to the rows of `x`.
        notify: As for `grouped_linear`.
    """
    if x.dim() != 2:
        raise ValueError(f"expected the experts' input as [tokens, hidden], got {tuple(x.shape)}")
    adds_up = counts.is_cuda or (sum(sizes := counts.tolist()) == len(x) and min(sizes, default=-1) >= 0)
    if not (len(counts) == len(gates_and_ups) == len(downs) and adds_up):
        raise ValueError(f"{len(downs)} experts and {len(x)} tokens do not go with the counts {counts.tolist()}")
    rows = Rows.counted(counts, len(x), x.device)
    _check_shapes(x, gates_and_ups[0], downs[0], factors, rows)
    first, second, in_graph = expert_projections(quantizer, x, gates_and_ups, downs, rows, exclusive, notify)
    return _Swiglu.apply(x, factors, first, second, ALONE, *in_graph)


def _check_shapes(x: Tensor, gate_and_up: Tensor, down: Tensor, factors: Tensor | None, rows: Rows) -> None:
    if gate_and_up.shape != (2 * down.shape[1], x.shape[-1]):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (x, gate_and_up, down))
        raise ValueError(f"expected [..., hidden], [2 * width, hidden] and [hidden, width], got {shapes}")
    if factors is not None and factors.shape != (rows.count,):
        raise ValueError(f"expected one factor for each of {rows.count} tokens, got {tuple(factors.shape)}")


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]
    projections: tuple[Projection, Projection]
    exchange: Exchange
    shape: torch.Size


class _Swiglu(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context,
        x: Tensor,
        factors: Tensor | None,
        first: Projection,
        second: Projection,
        exchange: Exchange,
        *weights: Tensor,
    ) -> Tensor:
        ctx.projections, ctx.exchange, ctx.shape = (first, second), exchange, x.shape
        operand, saved_input = first.quantize_input(input_source(x), exchange.gather_input)
        gate_up = first.forward(operand, trim=False)
        operand, saved_activation = second.quantize_input(Swiglu(gate_up, factors))
        ctx.save_for_backward(gate_up, factors, *saved_input, *saved_activation)  # type: ignore[arg-type]
        return finish_output(second.forward(operand, trim=True), x.shape, exchange)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        (first, second), (gate_up, factors, *saved) = ctx.projections, ctx.saved_tensors
        gradient = second.quantize_gradient(as_source(dout), ctx.exchange.scatter_output)
        dactivation, ddowns = second.backward(gradient, saved[-2:], ALONE, trim=False)
        dfactors = None if factors is None else factors.new_empty(len(factors), dtype=torch.float32)
        del gradient
        gradient = first.quantize_gradient(SwigluGradient(gate_up, factors, dactivation, dfactors))
        del dactivation
        dx, dfirsts = first.backward(gradient, saved[:2], ctx.exchange, trim=True)
        return dx.view(ctx.shape), dfactors, None, None, None, *dfirsts, *ddowns
