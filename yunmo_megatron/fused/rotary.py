"""Rotary position embedding in one Triton kernel, which reads any strides and computes in fp32."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import once_differentiable


def rotate(x: Tensor, angles: Tensor, scale: float = 1.0) -> Tensor:
    """Turn channel i with channel i + r/2 of `x`, `[s, b, h, d]`, by `angles[:, i]`, `[s, r]`, times `scale`.

    The two halves of `angles` are equal, as in Megatron's table. Channels from r on pass through.
    """
    return _Rotate.apply(x, angles, scale)


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, angles: Tensor, scale: float) -> Tensor:
        ctx.angles, ctx.scale = angles, scale
        return _launch(x, angles, scale, 1.0)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return _launch(gradient, ctx.angles, ctx.scale, -1.0), None, None


def _launch(x: Tensor, angles: Tensor, scale: float, direction: float) -> Tensor:
    x = x if x.stride(-1) == 1 else x.contiguous()
    tokens, batch, heads, width = x.shape
    half, out = angles.shape[1] // 2, x.new_empty(x.shape)
    out[..., 2 * half :] = x[..., 2 * half :]
    _rotate[(tokens * batch,)](
        x,
        angles.contiguous(),
        out,
        *x.stride()[:3],
        batch,
        float(scale),
        direction,
        H=heads,
        D=width,
        HALF=half,
        HEADS=triton.next_power_of_2(heads),
        CHANNELS=triton.next_power_of_2(half),
    )
    return out


@triton.jit
def _rotate(
    x: tl.tensor, angles: tl.tensor, out: tl.tensor, x_token: tl.tensor, x_batch: tl.tensor, x_head: tl.tensor,
    batch: tl.tensor, scale: tl.tensor, direction: tl.tensor, H: tl.constexpr, D: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    head, channel = tl.arange(0, HEADS).to(tl.int64)[:, None], tl.arange(0, CHANNELS)[None, :]
    inside = (head < H) & (channel < HALF)
    angle = tl.load(angles + row // batch * 2 * HALF + channel, channel < HALF).to(tl.float32)
    cos, sin = tl.cos(angle) * scale, tl.sin(angle) * scale * direction
    source = x + row // batch * x_token + row % batch * x_batch + head * x_head + channel
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    place = out + (row * H + head) * D + channel
    tl.store(place, (first * cos - second * sin).to(out.dtype.element_ty), inside)
    tl.store(place + HALF, (second * cos + first * sin).to(out.dtype.element_ty), inside)
