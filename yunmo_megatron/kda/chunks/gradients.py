"""The gradients of a chunk's inputs, from what the two scans left for it. The L2 norms and the gate are inside."""

import triton
import triton.language as tl

from yunmo_megatron.kda.chunks.decay import CHUNK, TOP_LEVEL, factors, log_decay, since, summable

_ROWS = tl.constexpr(32)


@triton.jit(do_not_specialize=["heads"])
def kda_input_gradients(
    q: tl.tensor, k: tl.tensor, g: tl.tensor, A_log: tl.tensor, dt_bias: tl.tensor, vectors: tl.tensor,
    dout: tl.tensor, errors: tl.tensor, dupdates: tl.tensor, states: tl.tensor, dstates: tl.tensor,
    dq: tl.tensor, dk: tl.tensor, dv: tl.tensor, dg: tl.tensor, dbeta: tl.tensor, dgate: tl.tensor,
    chunks: tl.tensor, scale: tl.tensor, bound: tl.tensor,
    q_stride: tl.tensor, k_stride: tl.tensor, g_stride: tl.tensor, heads: tl.tensor,
    K: tl.constexpr, V: tl.constexpr, BLOCK: tl.constexpr, GATE: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each chunk of each head. `dgate` gets its terms of the gradients of `dt_bias` and `A_log`."""
    tile = tl.program_id(0).to(tl.int64)
    chunk, head = tile // heads, tile % heads
    start, rows = tl.load(chunks + 4 * chunk).to(tl.int64), tl.arange(0, CHUNK)
    length = tl.load(chunks + 4 * chunk + 1)
    i, j, real = rows[:, None], rows[None, :], rows < length
    q, k, g = q + start * q_stride + head * K, k + start * k_stride + head * K, g + start * g_stride + head * K
    at, inside, values = start * heads + head, real[:, None], tl.arange(0, V)
    dq, dk, dg, vectors = dq + at * K, dk + at * K, dg + at * K, vectors + tile * (K + 4 * CHUNK)
    states, dstates, all_channels = states + tile * (V * K), dstates + tile * (V * K), tl.arange(0, K)[None, :]

    step, place = tl.load(vectors + K + rows), i * (heads * V) + values[None, :]
    dresult, error = tl.load(dout + at * V + place, inside, 0.0), tl.load(errors + at * V + place, inside, 0.0)
    dupdate = tl.load(dupdates + at * V + place, inside, 0.0)
    tl.store(dv + at * V + place, dupdate * step[:, None], inside)
    tl.store(dbeta + at + rows * heads, tl.sum(dupdate.to(tl.float32) * error, 1), real)
    tl.store(vectors + K + 3 * CHUNK + rows, step * tl.sum(dresult.to(tl.float32) * error, 1))
    dqk = (tl.dot(dresult, tl.trans(error)) * step[None, :]).to(tl.bfloat16)
    dkk = (tl.dot(dupdate, tl.trans(error)) * (-step[:, None] * step[None, :])).to(tl.bfloat16)
    rate = 1.0 if A_log is None else tl.exp(tl.load(A_log + head).to(tl.float32))

    for first in tl.range(0, K, BLOCK, disable_licm=True):
        channels = first + tl.arange(0, BLOCK)
        c = channels[None, :]
        bias = tl.zeros((BLOCK,), tl.float32) if dt_bias is None else tl.load(dt_bias + head * K + channels)
        decay, _ = log_decay(tl.load(g + i * g_stride + c, inside, 0.0), bias, rate, bound, GATE)
        decay = summable(tl.where(inside, decay, 0.0))
        q_scale, k_scale = tl.load(vectors + K + CHUNK + rows), tl.load(vectors + K + 2 * CHUNK + rows)
        query = tl.load(q + i * q_stride + c, inside, 0.0) * (scale * q_scale)[:, None]
        key = tl.load(k + i * k_stride + c, inside, 0.0) * k_scale[:, None]
        state, dstate = tl.load(states + values[:, None] * K + c), tl.load(dstates + values[:, None] * K + c)
        dtotal = tl.sum(state.to(tl.float32) * dstate, 0) * tl.load(vectors + channels)

        # `dsum` is the gradient of G, the running sum of the log decay. A pair adds to its later token exactly what it
        # takes from its earlier one, since both terms are made of the same rounded factors.
        from_start = tl.exp2(since(-1, decay))
        dquery, dkey = tl.dot(dresult, state) * from_start, tl.dot(dupdate, state) * from_start * -step[:, None]
        dsum = dquery * query + dkey * key
        level = TOP_LEVEL
        while level >= 0:
            later, earlier, served, level = factors(level, decay)
            late_query, late_key = (query * later).to(tl.bfloat16), (key * later).to(tl.bfloat16)
            early_key = (key * earlier).to(tl.bfloat16)
            own_qk, own_kk = tl.where(served, dqk, tl.zeros_like(dqk)), tl.where(served, dkk, tl.zeros_like(dkk))
            part = tl.dot(own_qk, early_key)
            dquery, dsum = dquery + part * later, dsum + part * late_query
            part = tl.dot(own_kk, early_key)
            dkey, dsum = dkey + part * later, dsum + part * late_key
            part = tl.dot(tl.trans(own_kk), late_key, tl.dot(tl.trans(own_qk), late_query))
            dkey, dsum = dkey + part * earlier, dsum - part * early_key
        tl.store(dq + i * (heads * K) + c, dquery, inside)
        to_state = tl.dot(error, dstate) * tl.exp2(-since(CHUNK - 1, decay)) * step[:, None]
        tl.store(dk + i * (heads * K) + c, dkey + to_state, inside)

        onward, high = tl.where(j >= i, 1.0, 0.0).to(tl.bfloat16), dsum.to(tl.bfloat16)
        ddecay = tl.dot(onward, (dsum - high).to(tl.bfloat16), tl.dot(onward, high))
        ddecay = tl.dot(tl.where(j < i, 1.0, 0.0).to(tl.bfloat16), (to_state * key).to(tl.bfloat16), ddecay)
        raw = tl.load(g + i * g_stride + c, inside, 0.0, volatile=True)  # read again, to keep it out of the registers
        value, slope = log_decay(raw, bias, rate, bound, GATE)
        ddecay = tl.where(inside, ddecay + dtotal[None, :], 0.0)
        tl.store(dg + i * (heads * K) + c, ddecay * slope, inside)
        if GATE is not None:
            drate = ddecay * (value if GATE == "softplus" else slope * (raw + bias[None, :]))
            tl.store(dgate + 2 * tile * K + channels, tl.sum(ddecay * slope, 0))
            tl.store(dgate + (2 * tile + 1) * K + channels, tl.sum(drate, 0))

    tl.debug_barrier()  # the L2 norms need whole rows, which other threads have written
    for first in tl.range(0, CHUNK, _ROWS):
        some = first + tl.arange(0, _ROWS)[:, None]
        q_factor, k_factor = tl.load(vectors + K + CHUNK + some), tl.load(vectors + K + 2 * CHUNK + some)
        ddiagonal, within = tl.load(vectors + K + 3 * CHUNK + some), some < length
        unit_q = tl.load(q + some * q_stride + all_channels, within, 0.0) * q_factor
        unit_k = tl.load(k + some * k_stride + all_channels, within, 0.0) * k_factor
        offsets = some * (heads * K) + all_channels
        dunit_q = scale * (tl.load(dq + offsets, within, 0.0) + ddiagonal * unit_k)
        dunit_k = tl.load(dk + offsets, within, 0.0) + scale * ddiagonal * unit_q
        tl.debug_barrier()
        tl.store(dq + offsets, (dunit_q - unit_q * tl.sum(dunit_q * unit_q, 1)[:, None]) * q_factor, within)
        tl.store(dk + offsets, (dunit_k - unit_k * tl.sum(dunit_k * unit_k, 1)[:, None]) * k_factor, within)
