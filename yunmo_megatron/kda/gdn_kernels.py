"""Gated DeltaNet's parallel kernels, in Triton. Between them run the scans of `chunks`, which describes the algorithm.

With one decay a head, token i sees token j through the single number `exp(G_i - G_j)`. That multiplies a product of
plain queries and keys, so no strength of decay needs the levels that KDA's kernels have. A program takes one chunk of
one value head, and reads the key head that it shares with `REPEATS - 1` others.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
_BLOCK = tl.constexpr(64)
"""The value channels that a program takes at a time."""
_FLOOR = tl.constexpr(-128.0)
"""fp32 holds nothing of a state that has decayed by `exp(_FLOOR)`."""


@triton.jit
def _locate(chunks: tl.tensor, heads: tl.tensor) -> tuple[tl.tensor, ...]:
    """This program's number, each token's index among all `[tokens, heads]`, and whether the token is in the chunk."""
    chunk, rows = chunks + 4 * (tl.program_id(0) // heads), tl.arange(0, CHUNK)
    places = (tl.load(chunk).to(tl.int64) + rows) * heads + tl.program_id(0) % heads
    return tl.program_id(0).to(tl.int64), places, rows < tl.load(chunk + 1)


@triton.jit
def _rows(x: tl.tensor, places: tl.tensor, real: tl.tensor, K: tl.constexpr) -> tl.tensor:
    return tl.load(x + places[:, None] * K + tl.arange(0, K)[None, :], real[:, None], 0.0)


@triton.jit
def _inverse_length(rows: tl.tensor) -> tl.tensor:
    """As FLA's L2 norm has it."""
    return tl.rsqrt(tl.sum(rows.to(tl.float32) * rows.to(tl.float32), 1) + 1e-6)


@triton.jit
def _decays(g: tl.tensor, places: tl.tensor, real: tl.tensor) -> tuple[tl.tensor, ...]:
    """The decay from the chunk's start to each token, from there to the end, over all of it, and between two tokens."""
    own = tl.load(g + places, real, 0.0)
    own = tl.where(own < _FLOOR, _FLOOR, own)  # a NaN stays one
    running, rows = tl.cumsum(own, 0), tl.arange(0, CHUNK)
    total = tl.sum(tl.where(rows == CHUNK - 1, running, 0.0))
    between = tl.exp(tl.where(rows[:, None] >= rows[None, :], running[:, None] - running[None, :], -float("inf")))
    return tl.exp(running), tl.exp(total - running), tl.exp(total), between


@triton.jit
def _solve(kk: tl.tensor, step: tl.tensor) -> tl.tensor:
    """`inverse(I + kk * step) @ kk` for a strictly lower triangular `kk`, over diagonal blocks of doubling size."""
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    solved = tl.where(apart == 1, kk, 0.0)
    for level in range(1, 6):
        across = tl.where(apart >> level == 1, kk, 0.0)
        left = tl.dot((solved * -step).to(tl.float16), across.to(tl.float16), across)
        solved = tl.dot((left * -step).to(tl.float16), solved.to(tl.float16), solved + left)
    return solved


@triton.jit(do_not_specialize=["heads"])
def gdn_within_chunks(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, beta: tl.tensor, decayed: tl.tensor, vectors: tl.tensor, pairs: tl.tensor,
    chunks: tl.tensor, scale: tl.tensor, heads: tl.tensor, K: tl.constexpr, REPEATS: tl.constexpr, FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """Writes `Prepared`, with keys of unit length throughout; unless `FIRST`, only its `decayed`."""
    tile, places, real = _locate(chunks, heads)
    query, key = _rows(q, places // REPEATS, real, K), _rows(k, places // REPEATS, real, K)
    q_factor, k_factor = _inverse_length(query), _inverse_length(key)
    from_start, to_end, total, between = _decays(g, places, real)
    rows, channels = tl.arange(0, CHUNK), tl.arange(0, K)
    decayed += tile * (3 * CHUNK * K) + rows[:, None] * K + channels[None, :]
    tl.store(decayed, query * (scale * q_factor * from_start)[:, None])
    tl.store(decayed + CHUNK * K, key * (k_factor * from_start)[:, None])
    tl.store(decayed + 2 * CHUNK * K, key * (k_factor * to_end)[:, None])
    if FIRST:
        step = tl.load(beta + places, real, 0.0)
        vectors += tile * (K + 4 * CHUNK)
        tl.store(vectors + channels, total)
        tl.store(vectors + K + rows, step)
        tl.store(vectors + K + CHUNK + rows, q_factor)
        tl.store(vectors + K + 2 * CHUNK + rows, k_factor)
        pairs += tile * (2 * CHUNK * CHUNK) + rows[:, None] * CHUNK + rows[None, :]
        between *= k_factor[None, :]
        tl.store(pairs, tl.dot(query, tl.trans(key)) * between * (scale * q_factor)[:, None])
        kk = tl.where(rows[:, None] > rows[None, :], tl.dot(key, tl.trans(key)) * between * k_factor[:, None], 0.0)
        tl.store(pairs + CHUNK * CHUNK, _solve(kk, step[None, :]))


@triton.jit(do_not_specialize=["heads"])
def gdn_pair_gradients(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, vectors: tl.tensor, dout: tl.tensor, errors: tl.tensor,
    dupdates: tl.tensor, dpairs: tl.tensor, dv: tl.tensor, dsum: tl.tensor, dbeta: tl.tensor, chunks: tl.tensor,
    scale: tl.tensor, heads: tl.tensor, K: tl.constexpr, V: tl.constexpr, REPEATS: tl.constexpr,
) -> None:  # fmt: skip
    """The first of three kernels, which together would not fit in the registers.

    `dpairs` gets the gradients of a stored query, and of a stored key, times a stored key. `dsum` gets these pairs'
    term in the gradient of G, the running sum of the log decay.
    """
    tile, places, real = _locate(chunks, heads)
    step, q_factor, k_factor = _factors(vectors, tile, K)
    rows = tl.arange(0, CHUNK)
    dqk, dkk, dstep = tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros((CHUNK, CHUNK), tl.float32), tl.zeros_like(step)
    for first in tl.static_range(0, V, _BLOCK):
        by_token = places[:, None] * V + first + tl.arange(0, _BLOCK)[None, :]
        error, dupdate = (
            tl.load(errors + by_token, real[:, None], 0.0),
            tl.load(dupdates + by_token, real[:, None], 0.0),
        )
        tl.store(dv + by_token, dupdate * step[:, None], real[:, None])
        dstep += tl.sum(dupdate.to(tl.float32) * error.to(tl.float32), 1)
        dqk = tl.dot(tl.load(dout + by_token, real[:, None], 0.0), tl.trans(error), dqk)
        dkk = tl.dot(dupdate, tl.trans(error), dkk)
    tl.store(dbeta + places, dstep, real)
    query, key = _rows(q, places // REPEATS, real, K), _rows(k, places // REPEATS, real, K)
    earlier, between = rows[:, None] > rows[None, :], _decays(g, places, real)[3] * (step * k_factor)[None, :]
    dqk *= between * (scale * q_factor)[:, None]
    dkk = tl.where(earlier, dkk * between * (-step * k_factor)[:, None], 0.0)
    dpairs += tile * (2 * CHUNK * CHUNK) + rows[:, None] * CHUNK + rows[None, :]
    tl.store(dpairs, dqk)
    tl.store(dpairs + CHUNK * CHUNK, dkk)
    through = tl.where(earlier, dqk * tl.dot(query, tl.trans(key)), 0.0) + dkk * tl.dot(key, tl.trans(key))
    tl.store(dsum + tile * CHUNK + rows, tl.sum(through, 1) - tl.sum(through, 0))


@triton.jit(do_not_specialize=["heads"])
def gdn_query_gradients(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, vectors: tl.tensor, dout: tl.tensor, states: tl.tensor,
    dstates: tl.tensor, dpairs: tl.tensor, dq: tl.tensor, dsum: tl.tensor, chunks: tl.tensor, scale: tl.tensor,
    heads: tl.tensor, K: tl.constexpr, V: tl.constexpr, REPEATS: tl.constexpr,
) -> None:  # fmt: skip
    """`dq` gets a term for each value head. `dsum` gains those of the queries and of the state's own decay."""
    tile, places, real = _locate(chunks, heads)
    _, q_factor, _ = _factors(vectors, tile, K)
    rows = tl.arange(0, CHUNK)
    from_start, _, total, _ = _decays(g, places, real)
    dtotal = tl.zeros((_BLOCK * K // 4,), tl.float32)
    for first in range(0, V * K, _BLOCK * K // 4):
        place = tile * (V * K) + first + tl.arange(0, _BLOCK * K // 4)
        dtotal += tl.load(states + place).to(tl.float32) * tl.load(dstates + place)
    own = tl.load(dsum + tile * CHUNK + rows) + tl.where(rows == CHUNK - 1, tl.sum(dtotal) * total, 0.0)
    dquery = _times_states(dout, states, tile, places, real, K, V) * (scale * q_factor * from_start)[:, None]
    query = _rows(q, places // REPEATS, real, K)
    tl.store(dsum + tile * CHUNK + rows, own + tl.sum(dquery * query, 1))
    dqk = tl.load(dpairs + tile * (2 * CHUNK * CHUNK) + rows[:, None] * CHUNK + rows[None, :])
    _store_across(dq, tl.dot(dqk, _rows(k, places // REPEATS, real, K), dquery), query, q_factor, places, real, K)


@triton.jit(do_not_specialize=["heads"])
def gdn_key_gradients(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, vectors: tl.tensor, errors: tl.tensor, dupdates: tl.tensor,
    states: tl.tensor, dstates: tl.tensor, dpairs: tl.tensor, dsum: tl.tensor, dk: tl.tensor, dg: tl.tensor,
    chunks: tl.tensor, heads: tl.tensor, K: tl.constexpr, V: tl.constexpr, REPEATS: tl.constexpr,
) -> None:  # fmt: skip
    """`dk` gets a term for each value head, and `dg` is completed from `dsum`."""
    tile, places, real = _locate(chunks, heads)
    step, _, k_factor = _factors(vectors, tile, K)
    rows = tl.arange(0, CHUNK)
    from_start, to_end, _, _ = _decays(g, places, real)
    dkey = _times_states(dupdates, states, tile, places, real, K, V) * (-step * k_factor * from_start)[:, None]
    to_state = _times_states(errors, dstates, tile, places, real, K, V) * (step * k_factor * to_end)[:, None]
    key = _rows(k, places // REPEATS, real, K)
    own, lost = tl.load(dsum + tile * CHUNK + rows) + tl.sum(dkey * key, 1), tl.sum(to_state * key, 1)
    dkey += to_state
    # A token's decay acts on what earlier keys give the state, and on all that it and later tokens read.
    tl.store(dg + places, tl.sum(tl.where(rows[:, None] > rows[None, :], lost[None, :], own[None, :]), 1), real)
    dpairs += tile * (2 * CHUNK * CHUNK) + rows[:, None] * CHUNK + rows[None, :]
    dkk = tl.load(dpairs + CHUNK * CHUNK)
    dkey = tl.dot(tl.trans(tl.load(dpairs)), _rows(q, places // REPEATS, real, K), dkey)
    _store_across(dk, tl.dot(tl.trans(dkk), key, tl.dot(dkk, key, dkey)), key, k_factor, places, real, K)


@triton.jit
def _factors(vectors: tl.tensor, tile: tl.tensor, K: tl.constexpr) -> tuple[tl.tensor, ...]:
    """Each token's beta, and the inverse lengths of its query and key."""
    first = vectors + tile * (K + 4 * CHUNK) + K + tl.arange(0, CHUNK)
    return tl.load(first), tl.load(first + CHUNK), tl.load(first + 2 * CHUNK)


@triton.jit
def _times_states(
    x: tl.tensor, states: tl.tensor, tile: tl.tensor, places: tl.tensor, real: tl.tensor, K: tl.constexpr,
    V: tl.constexpr,
) -> tl.tensor:  # fmt: skip
    """The chunk's `[CHUNK, V]` of `x` times its `[V, K]` of `states`."""
    total = tl.zeros((CHUNK, K), tl.float32)
    for first in range(0, V, _BLOCK):
        values = first + tl.arange(0, _BLOCK)
        rows = tl.load(x + places[:, None] * V + values[None, :], real[:, None], 0.0)
        total = tl.dot(rows, tl.load(states + (tile * V + values[:, None]) * K + tl.arange(0, K)[None, :]), total)
    return total


@triton.jit
def _store_across(
    out: tl.tensor, gradient: tl.tensor, x: tl.tensor, inverse_length: tl.tensor, places: tl.tensor, real: tl.tensor,
    K: tl.constexpr,
) -> None:  # fmt: skip
    """Store each row of `gradient` without its part along that row of `x`, which the L2 norm removes."""
    gradient -= x * (tl.sum(gradient * x, 1) * inverse_length * inverse_length)[:, None]
    tl.store(out + places[:, None] * K + tl.arange(0, K)[None, :], gradient, real[:, None])
