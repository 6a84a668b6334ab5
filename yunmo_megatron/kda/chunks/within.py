"""What each chunk contributes by itself: its decayed queries and keys, and how its tokens act on each other."""

import triton
import triton.language as tl

from yunmo_megatron.kda.chunks.decay import CHUNK, TOP_LEVEL, factors, inverse_length, log_decay, since, summable


@triton.jit(do_not_specialize=["heads"])
def kda_within_chunks(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, beta: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor,
    decayed: tl.tensor, vectors: tl.tensor, pairs: tl.tensor, chunks: tl.tensor, scale: tl.tensor, bound: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, g_stride: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, BLOCK: tl.constexpr, GATE: tl.constexpr, FIRST: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each chunk of each head. Writes `Prepared`; unless `FIRST`, only its `decayed`."""
    tile = tl.program_id(0).to(tl.int64)
    chunk, head = tile // heads, tile % heads
    start, rows = tl.load(chunks + 4 * chunk).to(tl.int64), tl.arange(0, CHUNK)
    i, j, real = rows[:, None], rows[None, :], rows < tl.load(chunks + 4 * chunk + 1)
    q, k, g = q + start * q_stride + head * K, k + start * k_stride + head * K, g + start * g_stride + head * K
    decayed, vectors = decayed + tile * (3 * CHUNK * K), vectors + tile * (K + 4 * CHUNK)

    if FIRST:
        whole_q = tl.load(q + i * q_stride + tl.arange(0, K)[None, :], real[:, None], 0.0).to(tl.float32)
        whole_k = tl.load(k + i * k_stride + tl.arange(0, K)[None, :], real[:, None], 0.0).to(tl.float32)
        q_scale, k_scale = scale * inverse_length(whole_q), inverse_length(whole_k)
        tl.store(vectors + K + rows, tl.load(beta + (start + rows) * heads + head, real, 0.0))
        tl.store(vectors + K + CHUNK + rows, inverse_length(whole_q))
        tl.store(vectors + K + 2 * CHUNK + rows, k_scale)
        qk = tl.where(i == j, (tl.sum(whole_q * whole_k, 1) * q_scale * k_scale)[:, None], 0.0)
        kk = tl.zeros((CHUNK, CHUNK), tl.float32)
    else:
        q_scale, k_scale = scale * tl.load(vectors + K + CHUNK + rows), tl.load(vectors + K + 2 * CHUNK + rows)
    rate = 1.0 if A_log is None else tl.exp(tl.load(A_log + head).to(tl.float32))

    for first in tl.range(0, K, BLOCK, disable_licm=True):
        channels = first + tl.arange(0, BLOCK)
        c = channels[None, :]
        bias = tl.zeros((BLOCK,), tl.float32) if dt_bias is None else tl.load(dt_bias + head * K + channels)
        decay, _ = log_decay(tl.load(g + i * g_stride + c, real[:, None], 0.0), bias, rate, bound, GATE)
        decay = tl.where(real[:, None], decay, 0.0)
        if FIRST:
            tl.store(vectors + channels, tl.exp(tl.sum(decay, 0)))
        decay = summable(decay)
        query = tl.load(q + i * q_stride + c, real[:, None], 0.0) * q_scale[:, None]
        key = tl.load(k + i * k_stride + c, real[:, None], 0.0) * k_scale[:, None]
        from_start = tl.exp2(since(-1, decay))
        tl.store(decayed + i * K + c, query * from_start)
        tl.store(decayed + (CHUNK + i) * K + c, key * from_start)
        tl.store(decayed + (2 * CHUNK + i) * K + c, key * tl.exp2(-since(CHUNK - 1, decay)))
        if FIRST:
            level = TOP_LEVEL
            while level >= 0:
                later, earlier, served, level = factors(level, decay)
                columns = tl.trans((key * earlier).to(tl.bfloat16))
                qk += tl.where(served, tl.dot((query * later).to(tl.bfloat16), columns), 0.0)
                kk += tl.where(served, tl.dot((key * later).to(tl.bfloat16), columns), 0.0)
    if FIRST:
        pairs += tile * (2 * CHUNK * CHUNK)
        tl.store(pairs + i * CHUNK + j, qk)
        tl.store(pairs + (CHUNK + i) * CHUNK + j, _solve(kk, tl.load(beta + (start + rows) * heads + head, real, 0.0)))


@triton.jit
def _solve(kk: tl.tensor, step: tl.tensor) -> tl.tensor:
    """`inverse(I + kk * step) @ kk` for a strictly lower triangular `kk`, over diagonal blocks of doubling size.

    Unit keys and steps up to 2 keep every entry within 1, so fp16 holds them.
    """
    apart = tl.arange(0, CHUNK)[:, None] ^ tl.arange(0, CHUNK)[None, :]
    solved = tl.where(apart == 1, kk, 0.0)
    step = step.to(tl.float32)
    for level in range(1, TOP_LEVEL + 1):
        across = tl.where(apart >> level == 1, kk, 0.0)
        left = tl.dot((solved * -step[None, :]).to(tl.float16), across.to(tl.float16), across)
        solved = tl.dot((left * -step[None, :]).to(tl.float16), solved.to(tl.float16), solved + left)
    return solved
