"""The serial part: a state, or its gradient, carried from chunk to chunk in registers.

A program takes `VALUES` value channels of one head through one piece of a document. It holds the state transposed,
`[VALUES, K]`, so that every product's result is the next one's left operand and never leaves the registers.
"""

import triton
import triton.language as tl

from yunmo_megatron.kda.chunks.decay import CHUNK

VALUES = tl.constexpr(64)


@triton.jit(do_not_specialize=["heads"])
def kda_scan(
    v: tl.tensor, dout: tl.tensor, decayed: tl.tensor, vectors: tl.tensor, pairs: tl.tensor, pieces: tl.tensor,
    initial: tl.tensor, at_cuts: tl.tensor, final: tl.tensor, out: tl.tensor, errors: tl.tensor, states: tl.tensor,
    dfinal: tl.tensor, dat_cuts: tl.tensor, dinitial: tl.tensor, dupdates: tl.tensor, dstates: tl.tensor,
    v_stride: tl.tensor, heads: tl.tensor, K: tl.constexpr, V: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """Without `dout`, the forward pass. With it, half of the programs recompute the states, and half go backward."""
    DIRECTIONS: tl.constexpr = 1 if dout is None else 2
    program = tl.program_id(0) // DIRECTIONS
    values = program % (V // VALUES) * VALUES + tl.arange(0, VALUES)
    head, piece = program // (V // VALUES) % heads, program // (V // VALUES) // heads
    start, tokens, chunk, document, before, after = _piece(pieces, piece)
    tile, place = chunk * heads + head, (head * V + values[:, None]) * K + tl.arange(0, K)[None, :]
    size, at = heads * V * K, (start * heads + head) * V
    if tl.program_id(0) % DIRECTIONS == 0:
        state = _entering(initial, at_cuts, document, before, size, place)
        state = _forward(
            state, v + start * v_stride + head * V, v_stride, tokens, tokens, decayed, vectors, pairs, tile, heads,
            values, out, errors, states, at, K, V, STAGES,
        )  # fmt: skip
        if final is not None:
            tl.store(final + document * size + place, state, after < 0)
    elif dout is not None:
        dstate = _entering(dfinal, dat_cuts, document, after, size, place)
        dstate = _backward(
            dstate, dout, tokens, decayed, vectors, pairs, tile, heads, values, dupdates, dstates, at, K, V, STAGES,
            dfinal is not None,
        )  # fmt: skip
        if dinitial is not None:
            tl.store(dinitial + document * size + place, dstate, before < 0)


@triton.jit(do_not_specialize=["heads"])
def kda_scan_to_cuts(
    v: tl.tensor, dout: tl.tensor, decayed: tl.tensor, vectors: tl.tensor, pairs: tl.tensor, pieces: tl.tensor,
    outer: tl.tensor, at_cuts: tl.tensor, maps: tl.tensor, v_stride: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, STAGES: tl.constexpr,
) -> None:  # fmt: skip
    """What each piece hands over a cut if nothing comes in over its other cut: a state or, given `dout`, a gradient.

    `outer` is what enters the documents. Going forward, a piece between two cuts also takes the identity through its
    chunks with values of zero. That gives the matrix by which it maps the state that comes in.
    """
    BLOCKS: tl.constexpr = (V + K if dout is None else V) // VALUES
    first = tl.program_id(0) % BLOCKS * VALUES
    head, piece = tl.program_id(0) // BLOCKS % heads, tl.program_id(0) // BLOCKS // heads
    start, tokens, chunk, document, before, after = _piece(pieces, piece)
    source, target = (before, after) if dout is None else (after, before)
    if target < 0 or (first >= V and source < 0):
        return
    values, channels = first + tl.arange(0, VALUES), tl.arange(0, K)[None, :]
    tile, place, size = chunk * heads + head, (head * V + values[:, None]) * K + channels, heads * V * K
    state = tl.where(values[:, None] - V == channels, 1.0, 0.0)
    if outer is not None:
        state += tl.load(outer + document * size + place, source < 0, 0.0)
    if dout is None:
        state = _forward(
            state, v + start * v_stride + head * V, v_stride, tokens, tl.where(first < V, tokens, 0), decayed, vectors,
            pairs, tile, heads, values, None, None, None, 0, K, V, STAGES,
        )  # fmt: skip
        tl.store(maps + ((source * heads + head) * K + values[:, None] - V) * K + channels, state, first >= V)
    else:
        at = (start * heads + head) * V
        state = _backward(
            state, dout, tokens, decayed, vectors, pairs, tile, heads, values, None, None, at, K, V, STAGES, False
        )
    tl.store(at_cuts + target * size + place, state, first < V)


@triton.jit(do_not_specialize=["heads"])
def kda_join_cuts(
    at_cuts: tl.tensor, maps: tl.tensor, runs: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, ROWS: tl.constexpr, BACKWARD: tl.constexpr,
) -> None:  # fmt: skip
    """Add to each of a document's cuts, in turn, what the cut before it passes on. `maps[n]` leads from n to n + 1."""
    program = tl.program_id(0)
    values, channels = program % (V // ROWS) * ROWS + tl.arange(0, ROWS), tl.arange(0, K)
    head, run = program // (V // ROWS) % heads, program // (V // ROWS) // heads
    first, last = tl.load(runs + 2 * run).to(tl.int64), tl.load(runs + 2 * run + 1).to(tl.int64)
    at_cuts += (head * V + values[:, None]) * K + channels[None, :]
    maps += head * K * K + channels[:, None] * K + channels[None, :]
    state = tl.load(at_cuts + (last if BACKWARD else first) * heads * V * K)
    for hop in tl.range(last - first, num_stages=1):
        cut = last - 1 - hop if BACKWARD else first + hop
        matrix, target = tl.load(maps + cut * heads * K * K), at_cuts + (cut if BACKWARD else cut + 1) * heads * V * K
        state = tl.dot(state, tl.trans(matrix) if BACKWARD else matrix, tl.load(target), input_precision="tf32x3")
        tl.debug_barrier()  # all threads have read what is about to be replaced
        tl.store(target, state)


@triton.jit
def _piece(pieces: tl.tensor, index: tl.tensor) -> tuple[tl.tensor, ...]:
    row = pieces + 6 * index
    start, chunk, document = tl.load(row).to(tl.int64), tl.load(row + 2).to(tl.int64), tl.load(row + 3).to(tl.int64)
    return start, tl.load(row + 1), chunk, document, tl.load(row + 4).to(tl.int64), tl.load(row + 5).to(tl.int64)


@triton.jit
def _entering(
    outer: tl.tensor, at_cuts: tl.tensor, document: tl.tensor, cut: tl.tensor, size: tl.tensor, place: tl.tensor
) -> tl.tensor:
    state = tl.zeros(place.shape, tl.float32)
    if outer is not None:
        state += tl.load(outer + document * size + place, cut < 0, 0.0)
    return state + tl.load(at_cuts + cut * size + place, cut >= 0, 0.0)


@triton.jit
def _forward(
    state: tl.tensor, v: tl.tensor, v_stride: tl.tensor, tokens: tl.tensor, with_values: tl.tensor, decayed: tl.tensor,
    vectors: tl.tensor, pairs: tl.tensor, first_tile: tl.tensor, heads: tl.tensor, values: tl.tensor, out: tl.tensor,
    errors: tl.tensor, states: tl.tensor, at: tl.tensor, K: tl.constexpr, V: tl.constexpr, STAGES: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes those of `states`, `out` and `errors` that are not None; the last two from the offset `at` on."""
    rows, channels = tl.arange(0, CHUNK), tl.arange(0, K)
    wide, square = rows[:, None] * K + channels[None, :], rows[:, None] * CHUNK + rows[None, :]
    for index in tl.range(tl.cdiv(tokens, CHUNK), num_stages=STAGES):
        done = index * CHUNK
        tile, real = first_tile + index * heads, rows[None, :] < tokens - done
        own, place = decayed + tile * (3 * CHUNK * K), rows[None, :] * (heads * V) + values[:, None]
        offset = at + tl.cast(done, tl.int64) * heads * V
        step = tl.load(vectors + tile * (K + 4 * CHUNK) + K + rows)[None, :]
        source = v + tl.cast(done, tl.int64) * v_stride + rows[None, :] * v_stride + values[:, None]
        target = tl.load(source, rows[None, :] < with_values - done, 0.0)
        rounded = state.to(tl.bfloat16)
        if states is not None:
            tl.store(states + tile * (V * K) + values[:, None] * K + channels[None, :], rounded)
        error = target - tl.dot(rounded, tl.trans(tl.load(own + CHUNK * K + wide)))
        solved = tl.load(pairs + (2 * tile + 1) * (CHUNK * CHUNK) + square)
        error = tl.dot((error * -step).to(tl.bfloat16), tl.trans(solved), error)
        update = (error * step).to(tl.bfloat16)
        if errors is not None:
            tl.store(errors + offset + place, error, real)
        if out is not None:
            result = tl.dot(rounded, tl.trans(tl.load(own + wide)))
            result = tl.dot(update, tl.trans(tl.load(pairs + 2 * tile * (CHUNK * CHUNK) + square)), result)
            tl.store(out + offset + place, result, real)
        state *= tl.load(vectors + tile * (K + 4 * CHUNK) + channels)[None, :]
        state = tl.dot(update, tl.load(own + 2 * CHUNK * K + wide), state)
    return state


@triton.jit
def _backward(
    dstate: tl.tensor, dout: tl.tensor, tokens: tl.tensor, decayed: tl.tensor, vectors: tl.tensor, pairs: tl.tensor,
    first_tile: tl.tensor, heads: tl.tensor, values: tl.tensor, dupdates: tl.tensor, dstates: tl.tensor, at: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, STAGES: tl.constexpr, UNROUNDED: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """Writes the gradient of each token's update, and of the state after each chunk, unless these are None.

    With `UNROUNDED` the last chunk also gets what bf16 rounds away from the `dstate` that comes in. In a short document
    that gradient can be most of what reaches a token.
    """
    rows, channels, count = tl.arange(0, CHUNK), tl.arange(0, K), tl.cdiv(tokens, CHUNK)
    wide, square = rows[:, None] * K + channels[None, :], rows[:, None] * CHUNK + rows[None, :]
    if UNROUNDED:
        to_end = tl.load(decayed + ((first_tile + (count - 1) * heads) * 3 + 2) * (CHUNK * K) + wide, count > 0, 0.0)
        rest = tl.dot((dstate - dstate.to(tl.bfloat16).to(tl.float32)).to(tl.bfloat16), tl.trans(to_end))
    for from_end in tl.range(count, num_stages=STAGES):
        index = count - 1 - from_end
        tile, real = first_tile + index * heads, rows[None, :] < tokens - index * CHUNK
        own, place = decayed + tile * (3 * CHUNK * K), rows[None, :] * (heads * V) + values[:, None]
        offset = at + tl.cast(index * CHUNK, tl.int64) * heads * V
        step = tl.load(vectors + tile * (K + 4 * CHUNK) + K + rows)[None, :]
        dresult, rounded = tl.load(dout + offset + place, real, 0.0), dstate.to(tl.bfloat16)
        if dstates is not None:
            tl.store(dstates + tile * (V * K) + values[:, None] * K + channels[None, :], rounded)
        dupdate = tl.dot(dresult, tl.load(pairs + 2 * tile * (CHUNK * CHUNK) + square), rest if UNROUNDED else None)
        if UNROUNDED:
            rest = tl.zeros_like(rest)
        dupdate = tl.dot(rounded, tl.trans(tl.load(own + 2 * CHUNK * K + wide)), dupdate)
        solved = tl.load(pairs + (2 * tile + 1) * (CHUNK * CHUNK) + square)
        dupdate = tl.dot((dupdate * -step).to(tl.bfloat16), solved, dupdate)
        if dupdates is not None:
            tl.store(dupdates + offset + place, dupdate, real)
        dstate *= tl.load(vectors + tile * (K + 4 * CHUNK) + channels)[None, :]
        dstate = tl.dot(dresult, tl.load(own + wide), dstate)
        dstate = tl.dot((dupdate * -step).to(tl.bfloat16), tl.load(own + CHUNK * K + wide), dstate)
    return dstate
