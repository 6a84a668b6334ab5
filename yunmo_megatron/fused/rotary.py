"""Rotary position embedding in one Triton kernel, which takes any strides and computes in fp32."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.hopper.launching import run


def rotate(x: Tensor, angles: Tensor, scale: float = 1.0) -> Tensor:
    """Apply rotary position embedding, with channel i paired with channel `i + r / 2`. The result is shaped like `x`.

    Args:
        x: Queries or keys, `[s, b, h, d]`. Channels from `r` on pass through unchanged.
        angles: `[s, r]`, in radians. Its two halves are equal, as in Megatron's table.
        scale: A factor on the rotated channels: Megatron's `mscale`.
    """
    return _Rotate.apply(x, _cos_sin_table(angles, scale, len(x)))


def split_and_rotate(mixed: Tensor, angles: Tensor, width: int, scale: float = 1.0) -> tuple[Tensor, Tensor, Tensor]:
    """Split a fused QKV projection and apply rotary position embedding, with no copy in between.

    Args:
        mixed: `[s, b, h_kv, (h / h_kv + 2) * width]`: each query group's queries, then its key, then its value.
        angles: As for `rotate`.
        width: The head dimension.
        scale: As for `rotate`.

    Returns:
        Rotated queries `[s, b, h, width]`, and rotated keys and unchanged values `[s, b, h_kv, width]`.
    """
    return _SplitAndRotate.apply(mixed.unflatten(3, (-1, width)), _cos_sin_table(angles, scale, len(mixed)))


def _cos_sin_table(angles: Tensor, scale: float, tokens: int) -> Tensor:
    """The scaled cosines and sines, `[s, 2, r / 2]`. Inside the kernel, each head would compute them again."""
    if len(angles) != tokens:
        raise ValueError(
            f"the rotary table has {len(angles)} rows for {tokens} tokens; "
            "switch on the patch 'rotary-variable-seq', which fits the table to the sequence"
        )
    half = angles[:, : angles.shape[1] // 2].float()
    cos_sin = torch.stack([half.cos(), half.sin()], dim=1)
    return cos_sin if scale == 1 else cos_sin * scale


class _RotaryContext(FunctionCtx):
    cos_sin: Tensor
    shape: torch.Size
    """That of the fused QKV input, if there is one."""


class _Rotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _RotaryContext, x: Tensor, cos_sin: Tensor) -> Tensor:
        ctx.cos_sin = cos_sin
        return _launch(x[:, :, None], cos_sin, 1.0).squeeze(2)

    @staticmethod
    @once_differentiable
    def backward(ctx: _RotaryContext, gradient: Tensor) -> tuple[Tensor, None]:
        return _launch(gradient[:, :, None], ctx.cos_sin, -1.0).squeeze(2), None


class _SplitAndRotate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _RotaryContext, mixed: Tensor, cos_sin: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        ctx.cos_sin, ctx.shape = cos_sin, mixed.shape
        q, k, v = _split_qkv(mixed)
        return _launch(q, cos_sin, 1.0).flatten(2, 3), _launch(k, cos_sin, 1.0).squeeze(3), _launch(v, None).squeeze(3)

    @staticmethod
    @once_differentiable
    def backward(ctx: _RotaryContext, *gradients: Tensor) -> tuple[Tensor, None]:
        dmixed = gradients[0].new_empty(ctx.shape)
        for gradient, cos_sin, part in zip(
            gradients, (ctx.cos_sin, ctx.cos_sin, None), _split_qkv(dmixed), strict=True
        ):
            _launch(gradient.unflatten(2, part.shape[2:4]), cos_sin, -1.0, part)
        return dmixed, None


def _split_qkv(mixed: Tensor) -> list[Tensor]:
    return list(mixed.split([mixed.shape[3] - 2, 1, 1], dim=3))


def _launch(x: Tensor, cos_sin: Tensor | None, direction: float = 1.0, out: Tensor | None = None) -> Tensor:
    """Rotate `x`, `[s, b, h_kv, heads per group, d]`, backwards if `direction` is -1. With no table, only copy it."""
    x = x if x.stride(-1) == 1 else x.contiguous()
    out = x.new_empty(x.shape) if out is None else out
    tokens, batch, groups, heads_per_group, width = x.shape
    half = width // 2 if cos_sin is None else cos_sin.shape[2]
    if 2 * half < width:
        out[..., 2 * half :] = x[..., 2 * half :]
    heads, channels = 1 << (groups * heads_per_group - 1).bit_length(), 1 << (half - 1).bit_length()
    run(
        _rotate,
        tokens * batch,
        *(x, cos_sin, out, *x.stride()[:4], *out.stride()[:4], batch, direction),
        *(groups * heads_per_group, heads_per_group, half, heads, channels),
        num_warps=min(4, max(1, heads * channels // 512)),
    )
    return out


@triton.jit
def _rotate(
    x: tl.tensor, cos_sin: tl.tensor, out: tl.tensor, x_token: tl.tensor, x_batch: tl.tensor, x_group: tl.tensor,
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
    if cos_sin is not None:
        table_entry = cos_sin + token * 2 * HALF + channel
        cos, sin = tl.load(table_entry, channel < HALF), tl.load(table_entry + HALF, channel < HALF) * direction
        first, second = first * cos - second * sin, second * cos + first * sin
    place = out + token * out_token + sample * out_batch + head // EACH * out_group + head % EACH * out_head + channel
    tl.store(place, first.to(out.dtype.element_ty), inside)
    tl.store(place + HALF, second.to(out.dtype.element_ty), inside)
