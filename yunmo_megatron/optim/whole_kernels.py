"""The Triton kernels at both ends of the Newton-Schulz iteration, for a batch of matrices that lie in many weights.

`table` is int64 `[batch, 8]`. A row has the addresses of a weight, its gradient, its momentum and its compensation;
then the matrix's rows in those, as `Part.runs` gives them; and whether the matrix is tall. `like` has their dtype.
`x` holds the matrices as `[batch, short side, long side]`, and both sides are multiples of 8.
`scale` is None, or one number by which the gradients are multiplied as they are read.
"""

from collections.abc import Sequence

import torch
import triton
import triton.language as tl
from torch import Tensor

_TILE = tl.constexpr(64)
_WEIGHT, _GRADIENT, _MOMENTUM, _COMPENSATION = map(tl.constexpr, range(4))


def add_gradients(
    table: Tensor, like: Tensor, shape: Sequence[int], scale: Tensor | None, momentum: float, nesterov: bool
) -> Tensor:
    """Update the momenta, and return the norm of what each matrix will orthogonalize, `[batch]`."""
    squares = like.new_empty(_grid(shape)[::-1], dtype=torch.float32)
    _add_gradients[_grid(shape)](table, like, squares, scale, *_eighths(shape), float(momentum), nesterov)
    return squares.sum(1).sqrt_()


def normalize(
    table: Tensor, like: Tensor, x: Tensor, factors: Tensor, scale: Tensor | None, momentum: float, nesterov: bool
) -> None:
    """Fill `x` with what is to be orthogonalized, each matrix times its entry of `factors`."""
    _normalize[_grid(x.shape)](table, like, x, factors, scale, *_eighths(x.shape), float(momentum), nesterov)


def update(table: Tensor, like: Tensor, x: Tensor, factor: float, keep: float) -> None:
    """`weight = keep * weight + factor * x`; for 16-bit weights by a compensated sum."""
    _update[_grid(x.shape)](table, like, x, *_eighths(x.shape), float(factor), float(keep), like.element_size() < 4)


def _grid(shape: Sequence[int]) -> tuple[int, int]:
    return triton.cdiv(shape[1], _TILE.value) * triton.cdiv(shape[2], _TILE.value), shape[0]


def _eighths(shape: Sequence[int]) -> tuple[int, int]:
    """The kernels multiply them by 8 again, and so the compiler knows that it may load 8 numbers at once."""
    return shape[1] // 8, shape[2] // 8


@triton.jit
def _tile(table: tl.tensor, short: tl.tensor, long: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's row of the table, its rows and columns of the matrix as stored, their offsets, and their mask."""
    entry = table + tl.program_id(1) * 8
    first, run, step, tall = tl.load(entry + 4), tl.load(entry + 5).to(tl.int32), tl.load(entry + 6), tl.load(entry + 7)
    height, width = tl.where(tall != 0, long, short) * 8, tl.where(tall != 0, short, long) * 8
    across = tl.cdiv(width, _TILE)
    rows = (tl.program_id(0) // across * _TILE + tl.arange(0, _TILE))[:, None]
    columns = (tl.program_id(0) % across * _TILE + tl.arange(0, _TILE))[None, :]
    offsets = (first + rows // run * step + rows % run) * width + columns
    return entry, rows, columns, offsets, (rows < height) & (columns < width)


@triton.jit
def _start(entry: tl.tensor, WHICH: tl.constexpr, like: tl.tensor) -> tl.tensor:
    return tl.multiple_of(tl.load(entry + WHICH).to(like.dtype), 16)


@triton.jit
def _gradient(entry: tl.tensor, like: tl.tensor, offsets: tl.tensor, inside: tl.tensor, scale: tl.tensor) -> tl.tensor:
    gradient = tl.load(_start(entry, _GRADIENT, like) + offsets, inside, 0.0).to(tl.float32)
    if scale is not None:
        gradient *= tl.load(scale)
    return gradient


@triton.jit
def _in_x(x: tl.tensor, short: tl.tensor, long: tl.tensor, down: tl.tensor, across: tl.tensor) -> tl.tensor:
    return x + (tl.program_id(1).to(tl.int64) * short * 8 + down) * (long * 8) + across


@triton.jit(do_not_specialize=["short", "long"])
def _add_gradients(
    table: tl.tensor, like: tl.tensor, squares: tl.tensor, scale: tl.tensor, short: tl.tensor, long: tl.tensor,
    momentum: tl.tensor, NESTEROV: tl.constexpr,
) -> None:  # fmt: skip
    entry, _, _, offsets, inside = _tile(table, short, long)
    buffer = _start(entry, _MOMENTUM, like) + offsets
    gradient = _gradient(entry, like, offsets, inside, scale)
    stored = (gradient + momentum * tl.load(buffer, inside, 0.0).to(tl.float32)).to(like.dtype.element_ty)
    tl.store(buffer, stored, inside)
    value = gradient + momentum * stored.to(tl.float32) if NESTEROV else stored.to(tl.float32)
    tl.store(squares + tl.program_id(1) * tl.num_programs(0) + tl.program_id(0), tl.sum(value * value))


@triton.jit(do_not_specialize=["short", "long"])
def _normalize(
    table: tl.tensor, like: tl.tensor, x: tl.tensor, factors: tl.tensor, scale: tl.tensor, short: tl.tensor,
    long: tl.tensor, momentum: tl.tensor, NESTEROV: tl.constexpr,
) -> None:  # fmt: skip
    entry, rows, columns, offsets, inside = _tile(table, short, long)
    value = tl.load(_start(entry, _MOMENTUM, like) + offsets, inside).to(tl.float32)
    if NESTEROV:
        value = _gradient(entry, like, offsets, inside, scale) + momentum * value
    value = (value * tl.load(factors + tl.program_id(1))).to(x.dtype.element_ty)
    if tl.load(entry + 7) != 0:
        tl.store(_in_x(x, short, long, columns, rows), value, inside)
    else:
        tl.store(_in_x(x, short, long, rows, columns), value, inside)


@triton.jit(do_not_specialize=["short", "long"])
def _update(
    table: tl.tensor, like: tl.tensor, x: tl.tensor, short: tl.tensor, long: tl.tensor, factor: tl.tensor,
    keep: tl.tensor, COMPENSATED: tl.constexpr,
) -> None:  # fmt: skip
    entry, rows, columns, offsets, inside = _tile(table, short, long)
    weight = _start(entry, _WEIGHT, like) + offsets
    exact = tl.load(weight, inside).to(tl.float32)
    if COMPENSATED:
        compensation = _start(entry, _COMPENSATION, like) + offsets
        exact += tl.load(compensation, inside).to(tl.float32)
    if tl.load(entry + 7) != 0:
        change = tl.load(_in_x(x, short, long, columns, rows), inside)
    else:
        change = tl.load(_in_x(x, short, long, rows, columns), inside)
    exact = keep * exact + factor * change.to(tl.float32)
    rounded = exact.to(like.dtype.element_ty)
    tl.store(weight, rounded, inside)
    if COMPENSATED:
        tl.store(compensation, (exact - rounded.to(tl.float32)).to(like.dtype.element_ty), inside)
