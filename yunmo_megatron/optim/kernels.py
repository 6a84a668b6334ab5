"""Triton kernels for Muon: a matrix product known to be symmetric, a strided scale-and-add, and normalizing."""

import functools

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from yunmo_megatron.hopper.launching import Address, form_of, launch, run

TILE, DEPTH = 128, 64
_GROUP = 8
"""Rows of tiles that are visited together, so that neighbouring programs share operands in L2."""
_SHARES, _RUN = tl.constexpr(256), tl.constexpr(4096)
"""At most `_SHARES` programs sum the squares of a matrix, each `_RUN` entries at a time."""


def symmetric_product(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None,
    alpha: float,
    beta: float,
    diagonal: float,
    out: Tensor | None = None,
) -> Tensor:
    """`alpha * left @ right.mT + beta * addend + diagonal * I` for contiguous `[batch, n, k]`, in half the work.

    Only tiles on and below the diagonal are computed; each is stored in its own place and its mirror image.
    """
    batch, size, depth = left.shape
    out = left.new_empty(batch, size, size) if out is None else out
    tiles = _lower_tiles(-(-size // TILE), left.device)
    arguments = (
        *(_describe(left, DEPTH), _describe(right, DEPTH), _describe(addend, TILE), _describe(out, TILE)),
        *(tiles, depth, float(alpha), float(beta), float(diagonal), TILE, DEPTH),
    )
    form = left.device, left.dtype, addend is None
    launch(_symmetric_product, form, (tiles.shape[0], batch, 1), *arguments, num_warps=4, num_stages=3)
    return out


def _describe(tensor: Tensor | None, columns: int) -> TensorDescriptor | None:
    if tensor is None:
        return None
    if not tensor.is_cuda:  # Triton's interpreter reads the tensor itself
        return TensorDescriptor.from_tensor(tensor, [1, TILE, columns])
    return _descriptor(tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride(), columns)


@functools.lru_cache(maxsize=1024)
def _descriptor(
    pointer: int, dtype: torch.dtype, shape: torch.Size, strides: tuple[int, ...], columns: int
) -> TensorDescriptor:
    return TensorDescriptor(Address(pointer, dtype), shape, strides, [1, TILE, columns])


@functools.cache
def _lower_tiles(count: int, device: torch.device) -> Tensor:
    tiles = [(row, column) for row in range(count) for column in range(row + 1)]
    tiles.sort(key=lambda tile: (tile[0] // _GROUP, tile[1], tile[0]))
    return torch.tensor(tiles, dtype=torch.int32, device=device)


@triton.jit(do_not_specialize=["depth"])
def _symmetric_product(
    left: tl.tensor, right: tl.tensor, addend: tl.tensor, out: tl.tensor, tiles: tl.tensor, depth: tl.tensor,
    alpha: tl.tensor, beta: tl.tensor, diagonal: tl.tensor, TILE: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    matrix = tl.program_id(1)
    row = tl.load(tiles + 2 * tl.program_id(0)) * TILE
    column = tl.load(tiles + 2 * tl.program_id(0) + 1) * TILE
    total = tl.zeros((TILE, TILE), tl.float32)
    for start in range(0, depth, DEPTH):
        a = left.load([matrix, row, start]).reshape(TILE, DEPTH)
        b = right.load([matrix, column, start]).reshape(TILE, DEPTH)
        total = tl.dot(a, b.T, total)
    total *= alpha
    if addend is not None:
        total += beta * addend.load([matrix, row, column]).reshape(TILE, TILE).to(tl.float32)
    if row == column:
        below = tl.arange(0, TILE)[:, None] - tl.arange(0, TILE)[None, :]
        corner = (total + tl.where(below == 0, diagonal, 0.0)).to(out.dtype)
        out.store([matrix, row, column], tl.where(below >= 0, corner, corner.T).reshape(1, TILE, TILE))
    else:
        result = total.to(out.dtype)
        out.store([matrix, row, column], result.reshape(1, TILE, TILE))
        out.store([matrix, column, row], result.T.reshape(1, TILE, TILE))


def scale_and_add(out: Tensor, source: Tensor, factor: Tensor | float, keep: float) -> None:
    """`out = keep * out + factor * source` in one pass, for 3-D tensors of any strides and float types.

    A tensor `factor` holds one number, or one for each index of the first dimension.
    """
    factors, number = (factor, 1.0) if isinstance(factor, Tensor) else (None, float(factor))
    _launch_scale_and_add(out, source, factors, int(factors is not None and factors.numel() > 1), number, float(keep))


def normalized(matrices: Tensor, dtype: torch.dtype) -> Tensor:
    """Each of `matrices`, `[batch, n, m]`, times the `operations.reciprocal` of its Frobenius norm; contiguous."""
    dense = matrices if matrices.is_contiguous() else matrices.mT.contiguous()  # no copy, if it is a transpose
    batch, rows, columns = shape = matrices.shape
    chunk = -(-rows * columns // (_SHARES.value * _RUN.value)) * _RUN.value
    shares = -(-rows * columns // chunk)
    squares = matrices.new_empty(batch * shares, dtype=torch.float32)
    run(_sum_squares, batch * shares, dense, squares, rows * columns, shares, chunk, num_warps=8)
    out = matrices.new_empty(shape, dtype=dtype)
    _launch_scale_and_add(out, matrices, squares, shares, 1.0, 0.0, divide=True)
    return out


def _launch_scale_and_add(
    out: Tensor, source: Tensor, factors: Tensor | None, each: int, factor: float, keep: float, divide: bool = False
) -> None:
    """`factors` has `each` entries for a matrix. With `divide` they are sums of squares, and else one at most."""
    batch, rows, columns = out.shape
    rest = rows, columns, *out.stride(), *source.stride(), keep != 0, divide, 64
    tensors = out, source, factors
    grid = -(-rows // 64) * -(-columns // 64) * batch, 1, 1
    launch(_scale_and_add, (form_of(tensors), rest), grid, *tensors, factor, keep, each, *rest)


@triton.jit
def _sum_squares(source: tl.tensor, squares: tl.tensor, length: tl.tensor, shares: tl.tensor, chunk: tl.tensor) -> None:
    """Each matrix's `length` entries are `shares` times a `chunk`, or fewer. A program takes one chunk."""
    program, total = tl.program_id(0).to(tl.int64), tl.zeros((_RUN,), tl.float32)
    for start in range(0, chunk, _RUN):
        entries = program % shares * chunk + start + tl.arange(0, _RUN)
        value = tl.load(source + program // shares * length + entries, entries < length, 0.0).to(tl.float32)
        total += value * value
    tl.store(squares + program, tl.sum(total))


@triton.jit(do_not_specialize=["factor_stride"])
def _scale_and_add(
    out: tl.tensor, source: tl.tensor, factors: tl.tensor, factor: tl.tensor, keep: tl.tensor,
    factor_stride: tl.tensor, rows: tl.tensor, columns: tl.tensor, out_batch: tl.tensor, out_row: tl.tensor,
    out_column: tl.tensor, source_batch: tl.tensor, source_row: tl.tensor, source_column: tl.tensor,
    KEEP: tl.constexpr, DIVIDE: tl.constexpr, BLOCK: tl.constexpr,
) -> None:  # fmt: skip
    across, down = tl.cdiv(columns, BLOCK), tl.cdiv(rows, BLOCK)
    program = tl.program_id(0).to(tl.int64)
    batch = program // (across * down)
    row = (program // across % down * BLOCK + tl.arange(0, BLOCK))[:, None]
    column = (program % across * BLOCK + tl.arange(0, BLOCK))[None, :]
    inside = (row < rows) & (column < columns)
    value = tl.load(source + batch * source_batch + row * source_row + column * source_column, inside)
    if DIVIDE:
        shares = tl.arange(0, _SHARES)
        norm = tl.sqrt(tl.sum(tl.load(factors + batch * factor_stride + shares, shares < factor_stride, 0.0)))
        factor = tl.div_rn(1.0, tl.where(norm < 1e-30, 1e-30, norm))
    elif factors is not None:
        factor = tl.load(factors + batch * factor_stride)
    value = value.to(tl.float32) * factor
    place = out + batch * out_batch + row * out_row + column * out_column
    if KEEP:
        value += keep * tl.load(place, inside).to(tl.float32)
    tl.store(place, value.to(out.dtype.element_ty), inside)
