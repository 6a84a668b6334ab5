"""KDA's output norm, `RMSNorm(x) * sigmoid(gate)` for each head, in one pass over memory each way."""

import torch
import triton
import triton.language as tl
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.hopper.launching import on_device, run
from yunmo_megatron.kda.chunks.decay import sigmoid_of

_ELEMENTS, _ROUNDS = 2048, 16
"""The elements that a program holds at a time, and how often it does so for one term of the weight's gradient."""


def gated_norm(x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
    """`x` and `gate` are `[..., d]`, like the result, and `weight` is `[d]`, for a power of two up to 2,048."""
    return _GatedNorm.apply(x.contiguous(), gate.contiguous(), weight.contiguous(), eps)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    eps: float


class _GatedNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, gate: Tensor, weight: Tensor, eps: float) -> Tensor:
        out, width = torch.empty_like(x), len(weight)
        with on_device(x.device):
            programs, rows = -(-x.numel() // _ELEMENTS), x.numel() // width
            run(kda_gated_norm, programs, x, gate, weight, out, rows, eps, WIDTH=width, ROWS=_ELEMENTS // width)
        ctx.eps = eps
        ctx.save_for_backward(x, gate, weight)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, gate, weight = ctx.saved_tensors
        dx, dgate, width = torch.empty_like(x), torch.empty_like(gate), len(weight)
        terms = x.new_empty(-(-x.numel() // (_ELEMENTS * _ROUNDS)), width, dtype=torch.float32)
        kda_gated_norm_backward[(len(terms),)](
            x, gate, weight, dout.contiguous(), dx, dgate, terms, x.numel() // width, ctx.eps,
            WIDTH=width, ROWS=_ELEMENTS // width, ROUNDS=_ROUNDS,
        )  # fmt: skip
        return dx, dgate, terms.sum(0).to(weight.dtype), None


@triton.jit
def _normalize(
    x: tl.tensor, gate: tl.tensor, block: tl.tensor, rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, ...]:  # fmt: skip
    row = block.to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    place, inside = row * WIDTH + tl.arange(0, WIDTH)[None, :], row < rows
    values, opening = tl.load(x + place, inside, 1.0).to(tl.float32), tl.load(gate + place, inside, 0.0).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values, 1) / WIDTH + eps)[:, None]
    return place, inside, values * factor, factor, sigmoid_of(opening)


@triton.jit(do_not_specialize=["rows"])
def kda_gated_norm(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, out: tl.tensor, rows: tl.tensor, eps: tl.tensor,
    WIDTH: tl.constexpr, ROWS: tl.constexpr,
) -> None:  # fmt: skip
    scale = tl.load(weight + tl.arange(0, WIDTH))[None, :]
    place, inside, unit, _, sigmoid = _normalize(x, gate, tl.program_id(0), rows, eps, WIDTH, ROWS)
    tl.store(out + place, unit * scale * sigmoid, inside)


@triton.jit(do_not_specialize=["rows"])
def kda_gated_norm_backward(
    x: tl.tensor, gate: tl.tensor, weight: tl.tensor, dout: tl.tensor, dx: tl.tensor, dgate: tl.tensor,
    terms: tl.tensor, rows: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, ROUNDS: tl.constexpr,
) -> None:  # fmt: skip
    scale, dscale = tl.load(weight + tl.arange(0, WIDTH)).to(tl.float32)[None, :], tl.zeros((ROWS, WIDTH), tl.float32)
    for step in range(ROUNDS):
        block = tl.program_id(0) * ROUNDS + step
        place, inside, unit, factor, sigmoid = _normalize(x, gate, block, rows, eps, WIDTH, ROWS)
        dscaled = tl.load(dout + place, inside, 0.0) * sigmoid
        dscale, dunit = dscale + dscaled * unit, dscaled * scale
        tl.store(dgate + place, dunit * unit * (1 - sigmoid), inside)
        tl.store(dx + place, (dunit - unit * (tl.sum(dunit * unit, 1) / WIDTH)[:, None]) * factor, inside)
    tl.store(terms + tl.program_id(0) * WIDTH + tl.arange(0, WIDTH), tl.sum(dscale, 0))
