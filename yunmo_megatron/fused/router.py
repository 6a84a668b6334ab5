"""A router's fp32 logits from 16-bit tokens and weights, on tensor cores and with no fp32 copy of the tokens."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.memory.gradients import add_product


def router_logits(x: Tensor, weight: Tensor) -> Tensor:
    """`x.float() @ weight.float().T`, for bf16 `x`, `[..., hidden]`, and `weight`, `[experts, hidden]`.

    The backward pass takes the logits' gradient as the sum of two bf16 numbers. That keeps 16 of its bits, for results
    that are rounded to 8.
    """
    return _Logits.apply(x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], len(weight))


def _wide_product(left: Tensor, right: Tensor) -> Tensor:
    total = left.new_zeros(len(left), right.shape[1], dtype=torch.float32)
    add_product(total, left, right)
    return total


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]


class _Logits(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(x, weight)
        return _wide_product(x, weight.T)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dlogits: Tensor) -> tuple[Tensor, Tensor]:
        x, weight = ctx.saved_tensors
        high = dlogits.to(x.dtype)
        both = torch.cat([high, (dlogits - high).to(x.dtype)], 1)
        dweight = _wide_product(both.T, x).unflatten(0, (2, -1)).sum(0)
        return both @ weight.repeat(2, 1), dweight.to(weight.dtype)
