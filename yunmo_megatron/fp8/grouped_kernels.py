"""Triton kernels for the FP8 products of all experts at once. An expert's tokens are whole blocks of rows.

PyTorch's grouped FP8 product takes neither E5M2 nor block scales, and cannot add to an fp32 gradient.
"""

import triton
import triton.language as tl

from yunmo_megatron.fp8 import operands

_BLOCK = tl.constexpr(operands.BLOCK)


@triton.jit(do_not_specialize=["tiles"])
def grouped_product(
    left: tl.tensor_descriptor, right: tl.tensor_descriptor, left_scales: tl.tensor, right_scales: tl.tensor,
    out: tl.tensor, blocks: tl.tensor, tiles: tl.tensor, height: tl.tensor, WIDTH: tl.constexpr, DEPTH: tl.constexpr,
    GROUP_ROWS: tl.constexpr, GROUP_COLUMNS: tl.constexpr, SQUARES: tl.constexpr, TRIM: tl.constexpr,
    COLUMNS: tl.constexpr, PROGRAMS: tl.constexpr, FLATTEN: tl.constexpr,
) -> None:  # fmt: skip
    """Each program takes tiles of `_BLOCK` x `COLUMNS` in turn.

    Group g's matrix starts at `[g * GROUP_ROWS, g * GROUP_COLUMNS]` of `right`, whose scales have `SQUARES` in a row;
    0 stands for one scale a tensor.
    """
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    down = tl.arange(0, _BLOCK)
    if SQUARES == 0:
        scale = tl.load(left_scales) * tl.load(right_scales)
    for tile in tl.range(tl.program_id(0), tiles, PROGRAMS, flatten=FLATTEN):
        block, column = tile // across, tile % across * COLUMNS
        group = tl.load(blocks + 3 * block + 2)
        outer, inner = group * GROUP_ROWS + column, group * GROUP_COLUMNS
        sums = tl.zeros((_BLOCK, COLUMNS), tl.float32)
        for step in range(DEPTH // _BLOCK):
            a, b = left.load([block * _BLOCK, step * _BLOCK]), right.load([outer, inner + step * _BLOCK])
            if SQUARES == 0:
                sums = tl.dot(a, b.T, sums)
            else:
                square = tl.load(right_scales + outer // _BLOCK * SQUARES + inner // _BLOCK + step)
                vector = tl.load(left_scales + step * height + block * _BLOCK + down)
                sums += tl.dot(a, b.T) * (vector * square)[:, None]
        if SQUARES == 0:
            sums *= scale
        if TRIM:
            rows, end = tl.load(blocks + 3 * block) + down, tl.load(blocks + 3 * block + 1)
        else:
            rows, end = down + block * _BLOCK, height
        columns = column + tl.arange(0, COLUMNS)
        inside = (rows[:, None] < end) & (columns[None, :] < WIDTH)
        tl.store(out + rows.to(tl.int64)[:, None] * WIDTH + columns[None, :], sums.to(out.dtype.element_ty), inside)


@triton.jit
def add_grouped_products(
    left: tl.tensor_descriptor, right: tl.tensor_descriptor, left_scales: tl.tensor, right_scales: tl.tensor,
    first_total: tl.tensor, offsets: tl.tensor, edges: tl.tensor, PARTS: tl.constexpr, PART: tl.constexpr,
    WIDTH: tl.constexpr, BLOCKWISE: tl.constexpr, ALIGNED: tl.constexpr, COLUMNS: tl.constexpr, SPAN: tl.constexpr,
) -> None:  # fmt: skip
    """A program has one tile of one group's total, which is `[PARTS * PART, WIDTH]` and starts at its offset.

    After `SPAN` blocks of tokens it adds its sums to the total. That is an atomic addition only so as not to wait for
    a load: no other program touches the tile, and the result is deterministic.
    """
    across: tl.constexpr = (WIDTH + COLUMNS - 1) // COLUMNS
    padded_part: tl.constexpr = (PART + _BLOCK - 1) // _BLOCK * _BLOCK
    padded_width: tl.constexpr = (WIDTH + _BLOCK - 1) // _BLOCK * _BLOCK
    row, column, group = tl.program_id(0) // across * _BLOCK, tl.program_id(0) % across * COLUMNS, tl.program_id(1)
    down, columns = tl.arange(0, _BLOCK), column + tl.arange(0, COLUMNS)
    offset, end = tl.load(offsets + group), tl.load(edges + group + 1)
    if ALIGNED:
        offset = offset // 8 * 8  # changes nothing, but lets the compiler use 16-byte accesses
    for start in range(tl.load(edges + group), end, SPAN):
        sums = tl.zeros((_BLOCK, COLUMNS), tl.float32)
        for block in range(start, tl.minimum(start + SPAN, end)):
            a, b = left.load([row, block * _BLOCK]), right.load([column, block * _BLOCK])
            if BLOCKWISE:
                outer = tl.load(left_scales + block * (PARTS * padded_part) + row + down)
                sums += (
                    tl.dot(a, b.T) * outer[:, None] * tl.load(right_scales + block * padded_width + columns)[None, :]
                )
            else:
                sums = tl.dot(a, b.T, sums)
        if not BLOCKWISE:
            sums *= tl.load(left_scales) * tl.load(right_scales)
        within = row % padded_part + down
        entries = first_total + offset + ((row // padded_part * PART + within)[:, None] * WIDTH + columns[None, :])
        tl.atomic_add(entries, sums, (within < PART)[:, None] & (columns < WIDTH)[None, :], sem="relaxed")
