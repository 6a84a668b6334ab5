"""A linear layer whose three matrix products run in FP8."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.fp8.exchange import Exchange, ranks, start_sum
from yunmo_megatron.fp8.norm import input_source
from yunmo_megatron.fp8.projection import Projection, as_source, shaped_like
from yunmo_megatron.fp8.quantizer import Quantizer
from yunmo_megatron.fp8.rows import Rows

ALONE = Exchange()


def linear(
    x: Tensor,
    weight: Tensor,
    quantizer: Quantizer,
    *,
    parts: int = 1,
    exchange: Exchange = ALONE,
    exclusive: bool = False,
) -> tuple[Tensor, ...]:
    """`x @ weight.T` in the weight's dtype, as `parts` contiguous tensors. Only `x` in FP8 is saved.

    Args:
        x: `[tokens, ..., in_features]`. Any sizes will do; multiples of 128 need no padding.
        weight: `[out_features, in_features]`. Its gradient is summed in fp32, into `main_grad` if it has one.
        parts: The number of equal results into which the output features are split.
        exchange: Tensor-parallel communication, which changes the number of tokens in the result.
        exclusive: As in `WeightGradient.finish`.
    """
    if x.dim() < 2 or x.shape[-1] != weight.shape[1] or len(weight) % parts:
        raise ValueError(f"cannot multiply {tuple(x.shape)} by a weight of {tuple(weight.shape)} in {parts} parts")
    projection = Projection(quantizer, [weight], token_rows(x, exchange), parts, exclusive)
    return _Linear.apply(x, weight, projection, exchange)


def token_rows(x: Tensor, exchange: Exchange) -> Rows:
    """The tokens that are multiplied. Each sequence-parallel rank's are padded by themselves."""
    groups = ranks(exchange.gather_input or exchange.scatter_output)
    length = len(x) * ranks(exchange.gather_input)
    if length % groups:
        raise ValueError(f"a sequence of {length} tokens cannot be split among {groups} ranks")
    return Rows.equal(groups, length // groups * x.shape[1:-1].numel(), x.device)


def finish_output(out: Tensor, shape: torch.Size, exchange: Exchange) -> Tensor:
    """The result for an input of this shape, from this rank's `[tokens, features]`."""
    length = shape[0] * ranks(exchange.gather_input) // ranks(exchange.scatter_output)
    return shaped_like(start_sum(out, exchange.scatter_output, None)(), shape, length)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    projection: Projection
    """It holds the weight, which a checkpoint would hand back from `save_for_backward` without its `main_grad`."""
    exchange: Exchange
    shape: torch.Size


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, _: Tensor, projection: Projection, exchange: Exchange) -> tuple[Tensor, ...]:
        ctx.projection, ctx.exchange, ctx.shape = projection, exchange, x.shape
        operand, saved = projection.quantize_input(input_source(x), exchange.gather_input)
        ctx.save_for_backward(*saved)
        outs = (projection.forward_part(operand, index) for index in range(projection.parts))
        return tuple(finish_output(out, x.shape, exchange) for out in outs)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, *douts: Tensor) -> tuple[Tensor | None, ...]:
        saved = ctx.saved_tensors
        dout = ctx.projection.quantize_gradient(as_source(*douts), ctx.exchange.scatter_output)
        dx, (dweight,) = ctx.projection.backward(dout, saved, ctx.exchange, trim=True)
        return dx.view(ctx.shape), dweight, None, None
