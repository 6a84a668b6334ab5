"""Splitting and joining a head's channels at the speed of memory, in both directions.

PyTorch copies a strided tensor one element at a time, so these functions view each 16 bytes as one element.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx


def join(first: Tensor, second: Tensor) -> Tensor:
    """`cat([first, second], -1)`, for `[..., heads, channels]`. A `second` with one head serves all heads."""
    return _Join.apply(first, second)


def split(x: Tensor, first: int) -> tuple[Tensor, Tensor]:
    """A view of the `first` channels, and a contiguous copy of the others."""
    return _Split.apply(x, first)


def has_wide_elements(x: Tensor) -> bool:
    """Whether `x.view(torch.complex128)`, whose elements have 16 bytes, exists and is aligned."""
    counts = x.storage_offset(), x.shape[-1], *x.stride()[:-1]
    return x.stride(-1) == 1 and not x.data_ptr() % 16 and not any(count * x.itemsize % 16 for count in counts)


def _concatenate(parts: Sequence[Tensor]) -> Tensor:
    if not all(map(has_wide_elements, parts)):
        return torch.cat(list(parts), -1)
    return torch.cat([x.view(torch.complex128) for x in parts], -1).view(parts[0].dtype)


class _JoinContext(FunctionCtx):
    first: int
    second: torch.Size


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _JoinContext, first: Tensor, second: Tensor) -> Tensor:
        ctx.first, ctx.second = first.shape[-1], second.shape
        return _concatenate([first, second.expand(*first.shape[:-1], -1)])

    @staticmethod
    def backward(ctx: _JoinContext, dout: Tensor) -> tuple[Tensor, Tensor]:
        return dout[..., : ctx.first], dout[..., ctx.first :].sum_to_size(ctx.second)


class _Split(torch.autograd.Function):
    @staticmethod
    def forward(ctx: FunctionCtx, x: Tensor, first: int) -> tuple[Tensor, Tensor]:
        return x[..., :first], _concatenate([x[..., first:]])

    @staticmethod
    def backward(ctx: FunctionCtx, *gradients: Tensor) -> tuple[Tensor, None]:
        return _concatenate(gradients), None
