"""Triton kernels that compute a matrix tile by tile, and store it and its transpose in FP8.

A block's scale is known as soon as its tile is. A whole tensor's is not, so `first_pass` quantizes with a guess while
it finds the maximum. `second_pass` then works out the true scale, and ends at once if the guess was that scale.

Maxima are taken over the bits of magnitudes, as integers. Infinity and NaN are then the largest, and cannot be lost.
"""

import triton
import triton.language as tl

from yunmo_megatron.fp8 import operands

_BLOCK, _LOWEST = tl.constexpr(operands.BLOCK), tl.constexpr(operands.LOWEST_EXPONENT)
_LARGEST_FINITE, _LOG2_E = tl.constexpr(0x7F7FFFFF), tl.constexpr(1.4426950408889634)
_SAMPLED = tl.constexpr(127)
"""The most tiles of a tensor whose underflows are counted."""
_FOUR = (
    "{ .reg .b16 low, high; cvt.rn.satfinite.FORMx2.f32 low, $2, $1; cvt.rn.satfinite.FORMx2.f32 high, $4, $3; "
    "mov.b32 $0, {low, high}; }"
)
_FOUR_E4M3, _FOUR_E5M2 = (tl.constexpr(_FOUR.replace("FORM", form)) for form in ("e4m3", "e5m2"))


@triton.jit
def load_matrix(source: tl.tuple, place: tl.tuple) -> tl.tuple:
    """A producer of tiles. `place` has a tile's padded rows, real rows, which of those exist, columns and number."""
    matrix, stride, width = source
    _, real, live, columns, _ = place
    inside = live[:, None] & (columns < width)[None, :]
    return (tl.load(matrix + real[:, None] * stride + columns[None, :], inside, 0.0).to(tl.float32),)


@triton.jit
def gather(source: tl.tuple, place: tl.tuple) -> tl.tuple:
    matrix, width, sources = source
    rows, real, live, columns, number = place
    chosen = tl.load(sources + real, live, 0).to(tl.int64)
    return load_matrix((matrix, width, width), (rows, chosen, live, columns, number))


@triton.jit
def normalize(source: tl.tuple, place: tl.tuple) -> tl.tuple:
    matrix, width, inverse_rms, weight = source
    _, real, live, columns, _ = place
    x = load_matrix((matrix, width, width), place)[0] * tl.load(inverse_rms + real, live, 0.0)[:, None]
    return (x * tl.load(weight + columns, columns < width, 0.0).to(tl.float32)[None, :],)


@triton.jit
def _gate_and_up(gate_up: tl.tensor, width: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tuple:
    entries = gate_up + rows[:, None] * (2 * width) + columns[None, :]
    gate, up = tl.load(entries).to(tl.float32), tl.load(entries + width).to(tl.float32)
    root = tl.rsqrt(1 + tl.exp2(-_LOG2_E * gate))  # a division would take several more instructions
    return gate, up, root * root


@triton.jit
def swiglu(source: tl.tuple, place: tl.tuple) -> tl.tuple:
    rows, real, live, columns, _ = place
    gate, up, sigmoid = _gate_and_up(source[0], source[1], rows, columns)
    activation = gate * sigmoid * up
    if len(source) > 2:
        activation *= tl.load(source[2] + real, live, 0.0).to(tl.float32)[:, None]
    return (activation,)


@triton.jit
def swiglu_gradient(source: tl.tuple, place: tl.tuple) -> tl.tuple:
    """With factors, each column of tiles also stores its share of their gradient."""
    rows, real, live, columns, tile_column = place
    dactivation = tl.load(source[2] + rows[:, None] * source[1] + columns[None, :])
    gate, up, sigmoid = _gate_and_up(source[0], source[1], rows, columns)
    dgated = dactivation.to(tl.float32) * sigmoid
    if len(source) > 3:
        tl.store(source[4] + tile_column.to(tl.int64) * source[5] + real, tl.sum(dgated * gate * up, 1), live)
        dgated *= tl.load(source[3] + real, live, 0.0).to(tl.float32)[:, None]
    return dgated * up * (1 + gate * (1 - sigmoid)), dgated * gate


@triton.jit
def _exponent(peak: tl.tensor, TOP: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """The addition carries into the exponent's bits if the significand is above 1.75."""
    needed = ((tl.minimum(peak, _LARGEST_FINITE) + 0x1FFFFF) >> 23) - (127 + TOP)
    return (tl.maximum(needed, _LOWEST) + (STEP - 1)) & -STEP


@triton.jit
def _power(exponent: tl.tensor) -> tl.tensor:
    return ((exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scale(peak: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return tl.where(peak > _LARGEST_FINITE, 0x7FC00000, (exponent + 127) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _to_fp8(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """`x.to(DTYPE)`, a whole word at a time.

    Triton converts pairs. If a pair then goes both into a word and, byte by byte, into a transpose, `ptxas` 12.8 gives
    the transpose whatever a register held before.
    """
    code: tl.constexpr = _FOUR_E5M2 if DTYPE.is_fp8e5() else _FOUR_E4M3
    return tl.inline_asm_elementwise(code, "=r,r,r,r,r", [x], tl.uint8, True, 4).to(DTYPE, bitcast=True)


@triton.jit
def _shuffled(ROWS: tl.constexpr) -> tl.tensor:
    """A tile's rows, in an order that gives each thread neighbours. `_transposed` then need not move single bytes."""
    return tl.arange(0, ROWS) % (ROWS // 4) * 4 + tl.arange(0, ROWS) // (ROWS // 4)


@triton.jit
def _transposed(x: tl.tensor) -> tl.tensor:
    """The transpose of a tile whose rows are `_shuffled`, in the usual order."""
    return x.reshape(4, x.shape[0] // 4, x.shape[1]).permute(2, 1, 0).reshape(x.shape[1], x.shape[0])


@triton.jit
def _scaled_by_blocks(
    x: tl.tensor, magnitudes: tl.tensor, scales: tl.tensor, outer: tl.tensor, within: tl.tensor, inner: tl.tensor,
    length: tl.tensor, depth: tl.tensor, AXIS: tl.constexpr, TOP: tl.constexpr, SQUARE: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Store the scales of the tile at `[outer + within, inner]` of a `[length, depth]` operand, deep along `AXIS`."""
    if SQUARE:
        peak = tl.max(magnitudes)
        place = outer // _BLOCK * (tl.cdiv(depth, 4 * _BLOCK) * 4) + inner // _BLOCK
    else:
        peak = tl.max(magnitudes, AXIS)
        place = (inner // _BLOCK).to(tl.int64) * length + outer + within
    exponent = _exponent(peak, TOP, 1)
    tl.store(scales + place, _scale(peak, exponent))
    return x * (_power(-exponent) if SQUARE else tl.expand_dims(_power(-exponent), AXIS))


@triton.jit
def _produce(
    PRODUCE: tl.constexpr, source: tl.tuple, blocks: tl.tensor, count: tl.tensor, across: tl.tensor, tile: tl.tensor,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tuple:  # fmt: skip
    """The tile of this number, or one for each half of the result."""
    row, down = tile // across * ROWS, _shuffled(ROWS)
    if blocks is None:
        first, end = row, count
    else:
        first, end = tl.load(blocks + row // _BLOCK * 3) + row % _BLOCK, tl.load(blocks + row // _BLOCK * 3 + 1)
    rows, real, columns = (row + down).to(tl.int64), first + down, tile % across * COLUMNS + tl.arange(0, COLUMNS)
    return PRODUCE(source, (rows, real.to(tl.int64), real < end, columns, tile % across))


@triton.jit
def _entries(
    matrix: tl.tensor, rows: tl.tensor, column: tl.tensor, width: tl.tensor, COLUMNS: tl.constexpr
) -> tl.tensor:
    return matrix + rows.to(tl.int64)[:, None] * width + column + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def _store(
    tiles: tl.tuple, plain: tl.tensor, plain_scales: tl.tensor, transposed: tl.tensor, transposed_scales: tl.tensor,
    height: tl.tensor, width: tl.tensor, first_column: tl.tensor, across: tl.tensor, tile: tl.tensor,
    exponent: tl.tensor, GRANULARITY: tl.constexpr, TOP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Quantize what `_produce` gave. With one scale, this returns the bits of the largest magnitude."""
    SQUARE: tl.constexpr = GRANULARITY == "square"
    row, down, along, peak = tile // across * ROWS, _shuffled(ROWS), tl.arange(0, COLUMNS), tl.full((), 0, tl.int32)
    for half in tl.static_range(len(tiles)):
        x, column = tiles[half], first_column + (half * across + tile % across) * COLUMNS
        magnitudes = x.to(tl.int32, bitcast=True) & 0x7FFFFFFF
        if GRANULARITY == "tensor":
            scaled, peak = x * _power(-exponent), tl.maximum(peak, tl.max(magnitudes))
        if plain is not None:
            if GRANULARITY != "tensor":
                scaled = _scaled_by_blocks(
                    x, magnitudes, plain_scales, row, down, column, height, width, 1, TOP, SQUARE
                )
            tl.store(_entries(plain, row + down, column, width, COLUMNS), _to_fp8(scaled, plain.dtype.element_ty))
        if transposed is not None:
            if GRANULARITY != "tensor":
                scaled = _scaled_by_blocks(
                    x, magnitudes, transposed_scales, column, along, row, width, height, 0, TOP, SQUARE
                )
            entries = transposed + (column + along).to(tl.int64)[:, None] * height + row + tl.arange(0, ROWS)[None, :]
            tl.store(entries, _transposed(_to_fp8(scaled, transposed.dtype.element_ty)))
    return peak


@triton.jit(do_not_specialize=["count", "across"])
def first_pass(
    PRODUCE: tl.constexpr, source: tl.tuple, plain: tl.tensor, plain_scales: tl.tensor, transposed: tl.tensor,
    transposed_scales: tl.tensor, blocks: tl.tensor, count: tl.tensor, height: tl.tensor, width: tl.tensor,
    first_column: tl.tensor, across: tl.tensor, state: tl.tensor, guess: tl.tensor, GRANULARITY: tl.constexpr,
    TOP: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each tile of the source, `across` in a row. The result is `[height, width]`.

    With one scale, `state` starts as two zeros, and gets the bits of the maximum and the guess that was used.
    """
    tile, exponent = tl.program_id(0), tl.load(guess) if GRANULARITY == "tensor" else 0
    peak = _store(
        _produce(PRODUCE, source, blocks, count, across, tile, ROWS, COLUMNS), plain, plain_scales, transposed,
        transposed_scales, height, width, first_column, across, tile, exponent, GRANULARITY, TOP, ROWS, COLUMNS,
    )  # fmt: skip
    if GRANULARITY == "tensor":
        tl.atomic_max(state, peak, sem="relaxed")
        tl.store(state + 1, exponent, tile == 0)


@triton.jit(do_not_specialize=["count", "across"])
def second_pass(
    PRODUCE: tl.constexpr, source: tl.tuple, plain: tl.tensor, scale: tl.tensor, transposed: tl.tensor,
    blocks: tl.tensor, count: tl.tensor, height: tl.tensor, width: tl.tensor, first_column: tl.tensor,
    across: tl.tensor, state: tl.tensor, guess: tl.tensor, tally: tl.tensor, TOP: tl.constexpr, STEP: tl.constexpr,
    ROWS: tl.constexpr, COLUMNS: tl.constexpr,
) -> None:  # fmt: skip
    """Settle a whole tensor's scale, if there is a `state`, and count underflows. At most one program for each tile."""
    program, programs, total = tl.program_id(0), tl.num_programs(0), height // ROWS * across
    if state is not None:
        peak, used = tl.load(state), tl.load(state + 1)
        exponent = _exponent(peak, TOP, STEP)
        if (program == 0) & (first_column == 0):
            tl.store(scale, _scale(peak, exponent))
            tl.store(guess, exponent)
            tl.atomic_add(tally + 2, (exponent > used).to(tl.int64), sem="relaxed")
            tl.atomic_add(tally + 3, (exponent != used).to(tl.int64), sem="relaxed")
        for number in range(program, tl.where(exponent == used, 0, total), programs):
            tile = tl.cast(number, tl.int32)
            _store(
                _produce(PRODUCE, source, blocks, count, across, tile, ROWS, COLUMNS), plain, None, transposed, None,
                height, width, first_column, across, tile, exponent, "tensor", TOP, ROWS, COLUMNS,
            )  # fmt: skip
        tl.debug_barrier()
    if plain is not None:  # noqa: SIM102  (one condition is the compiler's, the other the program's)
        if program < _SAMPLED:
            sample = program + programs * (program * (total // programs) // _SAMPLED)  # no other program rewrites it
            tiles = _produce(PRODUCE, source, blocks, count, across, sample, ROWS, COLUMNS)
            for half in tl.static_range(len(tiles)):
                column = first_column + (half * across + sample % across) * COLUMNS
                stored = tl.load(_entries(plain, sample // across * ROWS + _shuffled(ROWS), column, width, COLUMNS))
                nonzero = (tiles[half] != 0).to(tl.int32)
                lost = tl.where(stored.to(tl.uint8, bitcast=True) & 0x7F == 0, nonzero, 0)
                tl.atomic_add(tally, tl.sum(lost).to(tl.int64), sem="relaxed")
                tl.atomic_add(tally + 1, tl.sum(nonzero).to(tl.int64), sem="relaxed")


@triton.jit
def inverse_rms(x: tl.tensor, out: tl.tensor, width: tl.tensor, eps: tl.tensor, WIDTH: tl.constexpr) -> None:
    """One program for each row."""
    columns = tl.arange(0, WIDTH)
    row = tl.load(x + tl.program_id(0).to(tl.int64) * width + columns, columns < width, 0.0).to(tl.float32)
    tl.store(out + tl.program_id(0), tl.rsqrt(tl.sum(row * row) / width + eps))


@triton.jit
def transpose(matrix: tl.tensor, out: tl.tensor, height: tl.tensor, width: tl.tensor) -> None:
    """One program for each block."""
    across, within = width // _BLOCK, tl.arange(0, _BLOCK)
    row, columns = tl.program_id(0) // across * _BLOCK, tl.program_id(0) % across * _BLOCK + within
    block = tl.load(matrix + (row + _shuffled(_BLOCK)).to(tl.int64)[:, None] * width + columns[None, :])
    tl.store(out + columns.to(tl.int64)[:, None] * height + row + within[None, :], _transposed(block))
