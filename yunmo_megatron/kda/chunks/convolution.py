"""KDA's short causal convolution and SiLU, in one pass over memory each way.

A thread walks its channels through one chunk of tokens, and keeps the last three inputs in registers.
"""

# mypy: disable-error-code="assignment"
# Triton grows tuples in unrolled loops, and takes no annotation on them.

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.hopper.launching import on_device, run
from yunmo_megatron.kda.chunks.decay import sigmoid_of
from yunmo_megatron.kda.chunks.plan import chunk_table

TAPS = 4
FORWARD: dict[str, Any] = {"BLOCK": 512, "ROWS": 8, "num_warps": 4}
BACKWARD: dict[str, Any] = {"BLOCK": 512, "ROWS": 4, "num_warps": 4}


def convolve(x: Tensor, weight: Tensor, bounds: tuple[int, ...]) -> Tensor:
    """`silu` of the depthwise convolution of each token and the three before it in its document.

    Args:
        x: `[tokens, channels]`. The result has the same shape.
        weight: `[channels, 4]`. The last tap multiplies the current token.
        bounds: The token offsets of the documents.
    """
    return _Convolve.apply(
        x if x.stride(1) == 1 else x.contiguous(), weight.contiguous(), chunk_table(bounds, x.device)
    )


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    chunks: Tensor


class _Convolve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, weight: Tensor, chunks: Tensor) -> Tensor:
        out, channels = x.new_empty(x.shape), x.shape[1]
        with on_device(x.device):
            programs = len(chunks) * -(-channels // FORWARD["BLOCK"])
            run(kda_convolve, programs, x, weight, out, chunks, x.stride(0), channels, **FORWARD)
        ctx.chunks = chunks
        ctx.save_for_backward(x, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight), chunks = ctx.saved_tensors, ctx.chunks
        dx, terms = x.new_empty(x.shape), x.new_empty(len(chunks), TAPS, len(weight), dtype=torch.float32)
        kda_convolve_backward[(len(chunks) * -(-len(weight) // BACKWARD["BLOCK"]),)](
            x, weight, dout.contiguous(), dx, terms, chunks, x.stride(0), len(weight), **BACKWARD
        )
        return dx, terms.sum(0).T.to(weight.dtype, memory_format=torch.contiguous_format), None


@triton.jit
def _begin(
    x: tl.tensor, weight: tl.tensor, chunks: tl.tensor, stride: tl.tensor, channels: tl.tensor, BLOCK: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's chunk, first token and channels; their taps; and the three inputs before the chunk."""
    chunk = tl.program_id(0) // tl.cdiv(channels, BLOCK)
    own = tl.program_id(0) % tl.cdiv(channels, BLOCK) * BLOCK + tl.arange(0, BLOCK)
    start, before = tl.load(chunks + 4 * chunk).to(tl.int64), tl.load(chunks + 4 * chunk + 2)
    taps, window = (), ()
    for tap in tl.static_range(4):
        taps += (tl.load(weight + 4 * own + tap, own < channels, 0.0).to(tl.float32),)
    for tap in tl.static_range(3):
        window += (tl.load(x + (start + tap - 3) * stride + own, (own < channels) & (before > 0), 0.0).to(tl.float32),)
    return chunk, start, own, taps, window


@triton.jit
def _rows(
    x: tl.tensor, stride: tl.tensor, first: tl.tensor, end: tl.tensor, inside: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Several rows at once, so that their loads are under way together. Those from `end` on are zero."""
    rows = ()
    for row in tl.static_range(ROWS):
        rows += (tl.load(x + (first + row) * stride, inside & (first + row < end), 0.0),)
    return rows


@triton.jit
def kda_convolve(
    x: tl.tensor, weight: tl.tensor, out: tl.tensor, chunks: tl.tensor, stride: tl.tensor, channels: tl.tensor,
    BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    chunk, start, own, taps, window = _begin(x, weight, chunks, stride, channels, BLOCK)
    length, inside = tl.load(chunks + 4 * chunk + 1), own < channels
    oldest, older, old = window
    for first in range(0, length, ROWS):
        inputs = _rows(x + start * stride + own, stride, first, length, inside, ROWS)
        for row in tl.static_range(ROWS):
            new = inputs[row].to(tl.float32)
            z = taps[0] * oldest + taps[1] * older + taps[2] * old + taps[3] * new
            tl.store(out + (start + first + row) * channels + own, z * sigmoid_of(z), inside & (first + row < length))
            oldest, older, old = older, old, new


@triton.jit
def kda_convolve_backward(
    x: tl.tensor, weight: tl.tensor, dout: tl.tensor, dx: tl.tensor, terms: tl.tensor, chunks: tl.tensor,
    stride: tl.tensor, channels: tl.tensor, BLOCK: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    """An input's gradient is complete three tokens later, so the walk goes that far into the next chunk."""
    chunk, start, own, taps, window = _begin(x, weight, chunks, stride, channels, BLOCK)
    length, inside = tl.load(chunks + 4 * chunk + 1), own < channels
    end, zero = tl.minimum(length + 3, tl.load(chunks + 4 * chunk + 3)), tl.zeros((BLOCK,), tl.float32)
    oldest, older, old = window
    doldest, dolder, dold, dtap0, dtap1, dtap2, dtap3 = zero, zero, zero, zero, zero, zero, zero
    for first in range(0, length + 3, ROWS):
        inputs = _rows(x + start * stride + own, stride, first, end, inside, ROWS)
        douts = _rows(dout + start * channels + own, channels, first, end, inside, ROWS)
        for row in tl.static_range(ROWS):
            new, token = inputs[row].to(tl.float32), first + row
            z = taps[0] * oldest + taps[1] * older + taps[2] * old + taps[3] * new
            sigmoid = sigmoid_of(z)
            dz = douts[row] * sigmoid * (1 + z * (1 - sigmoid))
            place = dx + (start + token - 3) * channels + own
            tl.store(place, doldest + taps[0] * dz, inside & (token >= 3) & (token < length + 3))
            doldest, dolder, dold = dolder + taps[1] * dz, dold + taps[2] * dz, taps[3] * dz
            dz = tl.where(token < length, dz, 0.0)
            dtap0, dtap1, dtap2, dtap3 = dtap0 + dz * oldest, dtap1 + dz * older, dtap2 + dz * old, dtap3 + dz * new
            oldest, older, old = older, old, new
    dtaps = dtap0, dtap1, dtap2, dtap3
    for tap in tl.static_range(4):
        tl.store(terms + (4 * chunk.to(tl.int64) + tap) * channels + own, dtaps[tap], inside)
