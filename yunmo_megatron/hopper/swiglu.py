"""A SwiGLU block whose activation, forward and backward, happens inside the neighbouring matrix products."""

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from yunmo_megatron.hopper.product import ONCE, STRIP_ROWS, STRIPS, TILE_COLUMNS, product, strip, strip_indices
from yunmo_megatron.hopper.shared import LOG2_E
from yunmo_megatron.memory.gradients import WeightGradient, add_product

_AHEAD = gl.constexpr(2)
"""How many strips ahead the backward epilogue loads the saved gate and up."""


def swiglu_block(x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
    """`(silu(x @ gate.T) * (x @ up.T)) @ down.T`, for widths that are multiples of 8.

    The weights must get gradients only through this package (see `WeightGradient.finish`).

    Args:
        x: `[..., hidden]`. The result has the same shape.
        gate_and_up: `[2 * width, hidden]`: all rows of the gate, then all of the up projection.
        down: `[hidden, width]`.
    """
    return _SwigluBlock.apply(x, gate_and_up, down)


class _Context(FunctionCtx):
    """What the backward pass finds in `ctx`."""

    weights: tuple[Tensor, Tensor]
    saved_tensors: tuple[Tensor, ...]
    needs_input_grad: tuple[bool, ...]


class _SwigluBlock(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _Context, x: Tensor, gate_and_up: Tensor, down: Tensor) -> Tensor:
        rows, width = x.flatten(0, -2), down.shape[1]
        gate_up, activation = rows.new_empty(len(rows), 2 * width), rows.new_empty(len(rows), width)
        product(rows, gate_and_up.unflatten(0, (2, width)).mT, _activate, (gate_up, activation, gl.constexpr(width)))
        ctx.weights = gate_and_up, down  # a checkpoint would hand back saved tensors without their `main_grad`
        ctx.save_for_backward(rows, gate_up, activation)
        return torch.nn.functional.linear(activation.view(*x.shape[:-1], width), down)

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        (rows, gate_up, activation), (gate_and_up, down) = ctx.saved_tensors, ctx.weights
        drows, dgate_up = dout.flatten(0, -2), torch.empty_like(gate_up)
        product(drows, down, _differentiate, (gate_up, dgate_up, gl.constexpr(down.shape[1])))
        dx = (dgate_up @ gate_and_up).view(*dout.shape[:-1], -1) if ctx.needs_input_grad[0] else None
        dweights: list[Tensor | None] = [None, None]
        for index, (outer, inner) in enumerate(((dgate_up, rows), (drows, activation))):
            if ctx.needs_input_grad[1 + index]:
                gradient = WeightGradient(ctx.weights[index])
                add_product(gradient.total, outer.T, inner)
                dweights[index] = gradient.finish(exclusive=True)
        return dx, *dweights


@gluon.jit
def sigmoid_of(x: gl.tensor) -> gl.tensor:
    denominator = 1 + gl.exp2(-LOG2_E * x)
    return gl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=r,r", [denominator], gl.float32, True, 1)


@gluon.jit
def locate(row: gl.tensor, column: gl.tensor, rows: gl.tensor, WIDTH: gl.constexpr, STRIDE: gl.constexpr) -> gl.tuple:
    """A strip's offset in a matrix, its elements' offsets from there, and which of them exist."""
    down, across = strip_indices()
    inside = down < rows - row
    if WIDTH % TILE_COLUMNS:
        inside &= across < WIDTH - column
    return row.to(gl.int64) * STRIDE + column, down * STRIDE + across, inside


@gluon.jit
def _activate(
    halves: gl.shared_memory_descriptor, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, gate_up: gl.tensor,
    activation: gl.tensor, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """The forward epilogue. The tile's halves are gate and up: they are saved, and `silu(gate) * up` is stored."""
    for index in gl.static_range(STRIPS):
        gate, up = strip(halves, 0, index), strip(halves, 1, index)
        start, offsets, inside = locate(row + index * STRIP_ROWS, tile_column * 128, rows, WIDTH, 2 * WIDTH)
        gl.store(gate_up + start + offsets, gate, inside, eviction_policy=ONCE)
        gl.store(gate_up + start + WIDTH + offsets, up, inside, eviction_policy=ONCE)
        start, offsets, inside = locate(row + index * STRIP_ROWS, tile_column * 128, rows, WIDTH, WIDTH)
        gate32 = gate.to(gl.float32)
        gl.store(
            activation + start + offsets,
            (gate32 * sigmoid_of(gate32) * up.to(gl.float32)).to(gate.dtype),
            inside,
            eviction_policy=ONCE,
        )


@gluon.jit
def _differentiate(
    halves: gl.shared_memory_descriptor, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, gate_up: gl.tensor,
    dgate_up: gl.tensor, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """The backward epilogue. The tile is the activation's gradient, from which those of gate and up are stored."""
    prefetched: gl.tuple = ()
    for step in gl.static_range(2 * STRIPS + _AHEAD):
        if step < 2 * STRIPS:
            column = tile_column * TILE_COLUMNS + step % 2 * 128
            start, offsets, inside = locate(row + step // 2 * STRIP_ROWS, column, rows, WIDTH, 2 * WIDTH)
            gate, up = (
                gl.load(gate_up + start + offsets, inside, eviction_policy=ONCE),
                gl.load(gate_up + start + WIDTH + offsets, inside, eviction_policy=ONCE),
            )
            prefetched += ((gate, up, start, offsets, inside),)
        if step >= _AHEAD:
            gate, up, start, offsets, inside = prefetched[step - _AHEAD]
            gate32 = gate.to(gl.float32)
            sigmoid = sigmoid_of(gate32)
            dscaled = strip(halves, (step - _AHEAD) % 2, (step - _AHEAD) // 2).to(gl.float32) * sigmoid
            dgate = dscaled * up.to(gl.float32) * (1 + gate32 * (1 - sigmoid))
            gl.store(dgate_up + start + offsets, dgate.to(gate.dtype), inside, eviction_policy=ONCE)
            gl.store(
                dgate_up + start + WIDTH + offsets, (dscaled * gate32).to(gate.dtype), inside, eviction_policy=ONCE
            )
