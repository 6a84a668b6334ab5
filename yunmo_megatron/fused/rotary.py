"""Rotary position embedding in one Triton kernel, which takes any strides and computes in fp32."""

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
    return _Rotate.apply(x, _turns(angles, scale, len(x)))


def split_and_rotate(mixed: Tensor, angles: Tensor, width: int, scale: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    """Rotated queries and keys, and values, `[s, b, heads, width]` each, with no copy in between.

    `mixed` is `[s, b, groups, n * width]`: each group's queries, then its key, then its value.
    """
    return _SplitAndRotate.apply(mixed.unflatten(3, (-1, width)), _turns(angles, scale, len(mixed)))


def _turns(angles: Tensor, scale: float, tokens: int) -> Tensor:
    """`[s, 2, r / 2]`: cosines and sines. Inside the kernel each head would compute them again."""
    if len(angles) != tokens:
        raise ValueError(
            f"the rotary table has {len(angles)} rows for {tokens} tokens; the patch 'rotary-variable-seq' fits it"
        )
    half = angles[:, : angles.shape[1] // 2].float()
    turns = torch.stack([half.cos(), half.sin()], dim=1)
    return turns if scale == 1 else turns * scale


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, turns: Tensor) -> Tensor:
        ctx.turns = turns
        return _launch(x[:, :, None], turns, 1.0).squeeze(2)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return _launch(gradient[:, :, None], ctx.turns, -1.0).squeeze(2), None


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, mixed: Tensor, turns: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.turns, ctx.shape = turns, mixed.shape
        q, k, v = _parts(mixed)
        return _launch(q, turns, 1.0).flatten(2, 3), _launch(k, turns, 1.0).squeeze(3), _launch(v, None).squeeze(3)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        dmixed = gradients[0].new_empty(ctx.shape)
        for gradient, turns, part in zip(gradients, (ctx.turns, ctx.turns, None), _parts(dmixed), strict=True):
            _launch(gradient.unflatten(2, part.shape[2:4]), turns, -1.0, part)
        return dmixed, None


def _parts(mixed: Tensor) -> list[Tensor]:
    return list(mixed.split([mixed.shape[3] - 2, 1, 1], dim=3))


def _launch(x: Tensor, turns: Tensor | None, direction: float = 1.0, out: Tensor | None = None) -> Tensor:
    """`x` is `[s, b, groups, heads in a group, d]`. Without `turns` it is only copied."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    out = x.new_empty(x.shape) if out is None else out
    tokens, batch, groups, each, width = x.shape
    half = width // 2 if turns is None else turns.shape[2]
    if 2 * half < width:
        out[..., 2 * half :] = x[..., 2 * half :]
    heads, channels = triton.next_power_of_2(groups * each), triton.next_power_of_2(half)
    _rotate[(tokens * batch,)](
        *(x, turns, out, *x.stride()[:4], *out.stride()[:4], batch, direction),
        *(groups * each, each, half, heads, channels),
        num_warps=min(4, max(1, heads * channels // 512)),
    )
    return out


@triton.jit
def _rotate(
    x: tl.tensor, turns: tl.tensor, out: tl.tensor, x_token: tl.tensor, x_batch: tl.tensor, x_group: tl.tensor,
    x_head: tl.tensor, out_token: tl.tensor, out_batch: tl.tensor, out_group: tl.tensor, out_head: tl.tensor,
    batch: tl.tensor, direction: tl.tensor, H: tl.constexpr, EACH: tl.constexpr, HALF: tl.constexpr,
    HEADS: tl.constexpr, CHANNELS: tl.constexpr,
) -> None:  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    token, sample = row // batch, row % batch
    head, channel = tl.arange(0, HEADS).to(tl.int64)[:, None], tl.arange(0, CHANNELS)[None, :]
    inside = (head < H) & (channel < HALF)
    source = x + token * x_token + sample * x_batch + head // EACH * x_group + head % EACH * x_head + channel
    first, second = tl.load(source, inside).to(tl.float32), tl.load(source + HALF, inside).to(tl.float32)
    if turns is not None:
        turn = turns + token * 2 * HALF + channel
        cos, sin = tl.load(turn, channel < HALF), tl.load(turn + HALF, channel < HALF) * direction
        first, second = first * cos - second * sin, second * cos + first * sin
    place = out + token * out_token + sample * out_batch + head // EACH * out_group + head % EACH * out_head + channel
    tl.store(place, first.to(out.dtype.element_ty), inside)
    tl.store(place + HALF, second.to(out.dtype.element_ty), inside)
