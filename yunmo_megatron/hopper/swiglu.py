"""A SwiGLU block whose activation, forward and backward, happens inside the neighbouring matrix products."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from yunmo_megatron.hopper.product import ONCE, STRIP_ROWS, STRIPS, TILE_COLUMNS, product, strip, strip_indices
from yunmo_megatron.hopper.shared import LOG2_E
from yunmo_megatron.memory.gradients import WeightGradient, add_product

_AHEAD = gl.constexpr(2)
"""Strips whose gate and up are on their way while one is worked on."""


def swiglu_block(x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    """`(silu(x @ gate.T) * (x @ up.T)) @ down.T`, for widths that are multiples of 8.

    The weights must get gradients only through this package (see `WeightGradient.finish`).
    """
    return _SwigluBlock.apply(x, gate_and_up, down)


class _SwigluBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
        rows, width = x.flatten(0, -2), down.shape[1]
        both, active = rows.new_empty(len(rows), 2 * width), rows.new_empty(len(rows), width)
        product(rows, gate_and_up.unflatten(0, (2, width)).mT, _activate, (both, active, gl.constexpr(width)))
        ctx.weights = gate_and_up, down  # a checkpoint would hand back saved tensors without their `main_grad`
        ctx.save_for_backward(rows, both, active)
        return torch.nn.functional.linear(active.view(*x.shape[:-1], width), down)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        (rows, both, active), (gate_and_up, down) = ctx.saved_tensors, ctx.weights
        drows, dboth = dout.flatten(0, -2), torch.empty_like(both)
        product(drows, down, _differentiate, (both, dboth, gl.constexpr(down.shape[1])))
        dx = (dboth @ gate_and_up).view(*dout.shape[:-1], -1) if ctx.needs_input_grad[0] else None
        dweights: list[Tensor | None] = [None, None]
        for index, (outer, inner) in enumerate(((dboth, rows), (drows, active))):
            if ctx.needs_input_grad[1 + index]:
                gradient = WeightGradient(ctx.weights[index])
                add_product(gradient.total, outer.T, inner)
                dweights[index] = gradient.finish(exclusive=True)
        return dx, *dweights


@gluon.jit
def _sigmoid(x: gl.tensor) -> gl.tensor:
    denominator = 1 + gl.exp2(-LOG2_E * x)
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [denominator], gl.float32, True, 1)


@gluon.jit
def _locate(row: gl.tensor, column: gl.tensor, rows: gl.tensor, WIDTH: gl.constexpr, STRIDE: gl.constexpr) -> Any:
    """A strip's offset in a matrix, its elements' offsets from there, and which of them exist."""
    down, across = strip_indices()
    inside = down < rows - row
    if WIDTH % TILE_COLUMNS:
        inside &= across < WIDTH - column
    return row.to(gl.int64) * STRIDE + column, down * STRIDE + across, inside


@gluon.jit
def _activate(
    halves: gl.base_value, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, both: gl.tensor, active: gl.tensor,
    WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    for index in gl.static_range(STRIPS):
        gate, up = strip(halves, 0, index), strip(halves, 1, index)
        start, offsets, inside = _locate(row + index * STRIP_ROWS, tile_column * 128, rows, WIDTH, 2 * WIDTH)
        gl.store(both + start + offsets, gate, inside, eviction_policy=ONCE)
        gl.store(both + start + WIDTH + offsets, up, inside, eviction_policy=ONCE)
        start, offsets, inside = _locate(row + index * STRIP_ROWS, tile_column * 128, rows, WIDTH, WIDTH)
        wide = gate.to(gl.float32)
        gl.store(
            active + start + offsets,
            (wide * _sigmoid(wide) * up.to(gl.float32)).to(gate.dtype),
            inside,
            eviction_policy=ONCE,
        )


@gluon.jit
def _differentiate(
    halves: gl.base_value, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, both: gl.tensor, dboth: gl.tensor,
    WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    fetched: gl.tuple = ()
    for step in gl.static_range(2 * STRIPS + _AHEAD):
        if step < 2 * STRIPS:
            column = tile_column * TILE_COLUMNS + step % 2 * 128
            start, offsets, inside = _locate(row + step // 2 * STRIP_ROWS, column, rows, WIDTH, 2 * WIDTH)
            gate, up = (
                gl.load(both + start + offsets, inside, eviction_policy=ONCE),
                gl.load(both + start + WIDTH + offsets, inside, eviction_policy=ONCE),
            )
            fetched += ((gate, up, start, offsets, inside),)
        if step >= _AHEAD:
            gate, up, start, offsets, inside = fetched[step - _AHEAD]
            wide = gate.to(gl.float32)
            share = _sigmoid(wide)
            dshared = strip(halves, (step - _AHEAD) % 2, (step - _AHEAD) // 2).to(gl.float32) * share
            dgate = dshared * up.to(gl.float32) * (1 + wide * (1 - share))
            gl.store(dboth + start + offsets, dgate.to(gate.dtype), inside, eviction_policy=ONCE)
            gl.store(dboth + start + WIDTH + offsets, (dshared * wide).to(gate.dtype), inside, eviction_policy=ONCE)
