"""What each chunk contributes by itself: its decayed queries and keys, and how its tokens act on each other."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from yunmo_megatron.hopper.compat import tma_load
from yunmo_megatron.hopper.instructions import narrow, reciprocal, widen
from yunmo_megatron.hopper.shared import SQUARE, await_use, barriers, buffers
from yunmo_megatron.kda.chunks.decay import (
    CHUNK,
    RANGE,
    TOP_LEVEL,
    factor,
    log_decay,
    middle,
    remainder,
    served,
    signs,
    summable,
)
from yunmo_megatron.kda.chunks.tiles import clear_beyond, indices, left_operand, row_layout, store_rows, to_shared

BLOCK = gl.constexpr(64)
"""The number of channels that a program works on at a time."""
_ROWS, _COLUMNS = gl.constexpr(gl.SliceLayout(1, SQUARE.value)), gl.constexpr(gl.SliceLayout(0, SQUARE.value))


@gluon.jit(do_not_specialize=["heads"])
def kda_within_chunks(
    q: tma.tensor_descriptor, k: tma.tensor_descriptor, g: tma.tensor_descriptor, beta: gl.tensor, A_log: gl.tensor,
    dt_bias: gl.tensor, decayed: gl.tensor, vectors: gl.tensor, pairs: gl.tensor, chunks: gl.tensor, scale: gl.tensor,
    bound: gl.tensor, heads: gl.tensor, K: gl.constexpr, GATE: gl.constexpr, FIRST: gl.constexpr,
) -> None:  # fmt: skip
    """One program of four warps for each chunk of each head. Writes `Prepared`; unless `FIRST`, only its `decayed`."""
    BLOCKS: gl.constexpr = K // BLOCK
    chunk, head, tile = gl.program_id(0) // heads, gl.program_id(0) % heads, gl.program_id(0).to(gl.int64)
    start, length = gl.load(chunks + 4 * chunk), gl.load(chunks + 4 * chunk + 1)
    queries, keys, gates, loaded = buffers(q, BLOCKS), buffers(k, BLOCKS), buffers(g, BLOCKS), barriers(1, 1)
    fence_async_shared()
    mbarrier.expect(loaded.index(0), CHUNK * K * (4 + g.dtype.primitive_bitwidth // 8))
    for part in gl.static_range(BLOCKS):
        tma_load(q, [start, head * K + part * BLOCK], loaded.index(0), queries.index(part))
        tma_load(k, [start, head * K + part * BLOCK], loaded.index(0), keys.index(part))
        tma_load(g, [start, head * K + part * BLOCK], loaded.index(0), gates.index(part))
    decayed, vectors = decayed + tile * (3 * CHUNK * K), vectors + tile * (K + 4 * CHUNK)
    rows, columns, beta = gl.arange(0, CHUNK, _ROWS), gl.arange(0, CHUNK, _COLUMNS), beta + start.to(gl.int64) * heads
    i, j = indices(SQUARE)
    rate = 1.0 if A_log is None else gl.exp(gl.load(A_log + head).to(gl.float32))
    if FIRST:
        step = gl.load(beta + rows * heads + head, rows < length, 0.0)
    else:
        q_factor, k_factor = gl.load(vectors + K + CHUNK + rows), gl.load(vectors + K + 2 * CHUNK + rows)
    await_use(loaded, 0)
    for block in range(BLOCKS):
        clear_beyond(length, (queries.index(block), keys.index(block)), 4)

    if FIRST:
        q_factor, k_factor, diagonal = _lengths(queries, keys, BLOCKS)
        gl.store(vectors + K + rows, step * k_factor)
        gl.store(vectors + K + CHUNK + rows, q_factor)
        gl.store(vectors + K + 2 * CHUNK + rows, k_factor)
        qk, kk = gl.where(i == j, diagonal[:, None], 0.0), gl.zeros((CHUNK, CHUNK), gl.float32, SQUARE)
        lowest = TOP_LEVEL

    for block in range(BLOCKS):
        query, key, first = queries.index(block), keys.index(block), block * BLOCK
        bias = 0.0 if dt_bias is None else gl.load(dt_bias + head * K + first + j).to(gl.float32)
        exact = gl.where(i < length, log_decay(widen(gates.index(block).load(SQUARE)), bias, rate, bound, GATE)[0], 0.0)
        decay, rest = to_shared(summable(exact)), to_shared(remainder(exact))
        zero = (length + block) // (4 * CHUNK)  # `ptxas` 12.8 loses a left operand that is the same in every round
        so_far = signs(i, j, zero - 1)
        from_start = gl.exp2(warpgroup_mma(left_operand(so_far), rest, _product(so_far, decay)))
        if FIRST:
            gl.store(vectors + first + j + 0 * i, from_start, i == CHUNK - 1)
        _store(decayed + first, widen(query.load(SQUARE)) * (scale * q_factor)[:, None] * from_start, K)
        _store(decayed + CHUNK * K + first, widen(key.load(SQUARE)) * k_factor[:, None] * from_start, K)
        to_end = gl.exp2(-_since(zero + CHUNK - 1, decay))
        _store(decayed + 2 * CHUNK * K + first, widen(key.load(SQUARE)) * to_end, K)
        if FIRST:
            level = TOP_LEVEL
            while level >= 0:
                exponent = _since(middle(i, level), decay)
                last, later = gl.max(gl.max(gl.abs(exponent), 1), 0) <= RANGE, factor(exponent)
                early_key = to_shared(narrow(widen(key.load(SQUARE)) * reciprocal(later))).permute((1, 0))
                late_query, late_key = (
                    narrow(widen(query.load(SQUARE)) * later),
                    narrow(widen(key.load(SQUARE)) * later),
                )
                qk = gl.where(served(i, j, level, last), qk + _product(late_query, early_key), qk)
                kk = gl.where(served(i, j, level, last), kk + _product(late_key, early_key), kk)
                lowest, level = gl.minimum(lowest, level), gl.where(last, -1, level - 1)
    if FIRST:
        gl.store(vectors + K + 3 * CHUNK, lowest.to(gl.float32))
        pairs += tile * (2 * CHUNK * CHUNK)
        _store(pairs, qk * (scale * q_factor)[:, None], CHUNK)
        column_factor = gl.convert_layout(k_factor, _COLUMNS)[None, :]
        column_step = gl.load(beta + columns * heads + head, columns < length, 0.0).to(gl.float32)[None, :]
        solved = _solve(kk * k_factor[:, None] * column_factor, column_step)
        _store(pairs + CHUNK * CHUNK, solved * reciprocal(column_factor), CHUNK)
    mbarrier.invalidate(loaded.index(0))


@gluon.jit
def _lengths(
    queries: gl.shared_memory_descriptor, keys: gl.shared_memory_descriptor, BLOCKS: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The inverse lengths of each token's query and key, as FLA's L2 norm has them, and the product of the two."""
    qq, kk, qk = 1e-6, 1e-6, 0.0
    for block in gl.static_range(BLOCKS):
        query, key = widen(queries.index(block).load(SQUARE)), widen(keys.index(block).load(SQUARE))
        qq, kk, qk = qq + gl.sum(query * query, 1), kk + gl.sum(key * key, 1), qk + gl.sum(query * key, 1)
    return gl.rsqrt(qq), gl.rsqrt(kk), qk


@gluon.jit
def _solve(kk: gl.tensor, step: gl.tensor) -> gl.tensor:
    """`inverse(I + kk * step) @ kk` for a strictly lower triangular `kk`, over diagonal blocks of doubling size.

    Unit keys and steps up to 2 keep every entry within 1, so fp16 holds them.
    """
    i, j = indices(SQUARE)
    solved = gl.where(served(i, j, 0, False), kk, 0.0)
    for level in range(1, TOP_LEVEL + 1):
        across = gl.where(served(i, j, level, False), kk, 0.0)
        left = warpgroup_mma(left_operand((solved * -step).to(gl.float16)), to_shared(across.to(gl.float16)), across)
        right = to_shared(solved.to(gl.float16))
        solved = warpgroup_mma(left_operand((left * -step).to(gl.float16)), right, solved + left)
    return solved


@gluon.jit
def _since(token: gl.tensor, decay: gl.shared_memory_descriptor) -> gl.tensor:
    """`G_i - G_token` to the base 2, for each token i; `token` is one index, or one for each i."""
    i, term = indices(SQUARE)
    return _product(signs(i, term, token), decay)


@gluon.jit
def _product(left: gl.tensor, right: gl.shared_memory_descriptor) -> gl.tensor:
    return warpgroup_mma(left_operand(left), right, gl.zeros((CHUNK, CHUNK), gl.float32, SQUARE), use_acc=False)


@gluon.jit
def _store(first: gl.tensor, x: gl.tensor, STRIDE: gl.constexpr) -> None:
    store_rows(first, gl.convert_layout(narrow(x), row_layout(CHUNK, 4)), STRIDE, CHUNK)
