"""The gradients of a chunk's inputs, from what the two scans left for it. The L2 norms and the gate are inside.

A program stays on its multiprocessor and takes one tile, a chunk of a head, after another, while the copy engine loads
the next. It holds tensors as `[channels, tokens]`. A product over the tokens then takes its left operand from the
registers, and only `[tokens, tokens]` matrices pass through shared memory.

Queries and keys stay as they came. Their inverse lengths go into those matrices as constants, and at the end each
gradient loses its part along its own vector, which is the L2 norm's derivative.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, warpgroup_mma

from yunmo_megatron.hopper.compat import sync_warps, tma_load
from yunmo_megatron.hopper.instructions import narrow, reciprocal, widen
from yunmo_megatron.hopper.shared import await_use, barriers, buffers
from yunmo_megatron.kda.chunks.decay import CHUNK, TOP_LEVEL, factor, log_decay, middle, served, signs, summable
from yunmo_megatron.kda.chunks.tiles import clear_beyond, indices, left_operand, row_layout, store_rows, to_shared


class Tiles(NamedTuple):
    """What a tile reads: as the copy engine's descriptors, or as the shared memory that it fills."""

    q: gl.base_value
    k: gl.base_value
    g: gl.base_value
    dout: gl.base_value
    errors: gl.base_value
    dupdates: gl.base_value
    states: gl.base_value
    dstates: gl.base_value


class _Tile(NamedTuple):
    number: gl.tensor
    head: gl.tensor
    start: gl.tensor
    length: gl.tensor


@gluon.constexpr_function
def _wide(warps: int) -> gl.NVMMADistributedLayout:
    """The layout of `[channels, tokens]`: a warp has 16 channels."""
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, 64, 16])


@gluon.constexpr_function
def _square(warps: int) -> gl.NVMMADistributedLayout:
    """The layout of `[tokens, tokens]`."""
    return gl.NVMMADistributedLayout([3, 0], [4, warps // 4], [16, 256 // warps, 16])


@gluon.jit(do_not_specialize=["heads", "count"])
def kda_input_gradients(
    q: gl.base_value, k: gl.base_value, g: gl.base_value, dout: gl.base_value, errors: gl.base_value,
    dupdates: gl.base_value, states: gl.base_value, dstates: gl.base_value, token_vectors: gl.base_value,
    vectors: gl.tensor, A_log: gl.tensor, dt_bias: gl.tensor, dq: gl.tensor, dk: gl.tensor, dv: gl.tensor,
    dg: gl.tensor, dbeta: gl.tensor, dgate: gl.tensor, chunks: gl.tensor, scale: gl.tensor, bound: gl.tensor,
    heads: gl.tensor, count: gl.tensor, K: gl.constexpr, V: gl.constexpr, GATE: gl.constexpr,
) -> None:  # fmt: skip
    """Launch it with `K // 16` warps. `dgate` gets each tile's terms of the gradients of `dt_bias` and `A_log`.

    A head has `V` value channels. It adds up the terms of as many of them as a tile of `dout` has.
    """
    WARPS: gl.constexpr = K // 16
    sources = Tiles(q, k, g, dout, errors, dupdates, states, dstates)
    memory = [buffers(source, 1) for source in sources]
    factors, scans_loaded, inputs_loaded = buffers(token_vectors, 6), barriers(1, 1), barriers(1, 1)
    fence_async_shared()
    following = _locate(chunks, gl.program_id(0), heads, count)
    _load_scans(sources, token_vectors, _view(memory, 0), factors, 0, following, scans_loaded, True, V)
    channels = gl.arange(0, K, gl.SliceLayout(1, _wide(WARPS)))
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(0, _wide(WARPS)))[None, :]

    for turn in range(gl.cdiv(count - gl.program_id(0), gl.num_programs(0))):
        tile, following = following, _locate(chunks, following.number + gl.num_programs(0), heads, count)
        zero = tile.length // (2 * CHUNK)  # the compiler would keep what is constant, and has no registers for it
        shared = _view(memory, zero)
        _load_inputs(sources, shared, tile, inputs_loaded)
        own, at = vectors + tile.number.to(gl.int64) * (K + 4 * CHUNK), tile.start.to(gl.int64) * heads + tile.head
        total, lowest = gl.load(own + channels), gl.load(own + K + 3 * CHUNK).to(gl.int32)
        rate = 1.0 if A_log is None else gl.exp(gl.load(A_log + tile.head).to(gl.float32))
        bias = 0.0 if dt_bias is None else gl.load(dt_bias + tile.head * K + channels).to(gl.float32)[:, None]
        steps, q_factors, k_factors = [factors.index(turn % 2 * 3 + row) for row in (0, 1, 2)]

        await_use(scans_loaded, turn)
        clear_beyond(tile.length, (shared.dout, shared.errors, shared.dupdates), WARPS)
        ddiagonal = _values(shared, steps, q_factors, k_factors, dv + at * V, dbeta + at, heads, tile.length, V, WARPS)
        dtotal = total * gl.sum(_by_channel(shared.states, WARPS) * _by_channel(shared.dstates, WARPS), 1)
        dqk, dkk = _pairs(shared, steps, q_factors, k_factors, scale, WARPS)
        step = _by_token(steps, WARPS)
        dquery = _product(shared.states.permute((1, 0)), shared.dout.permute((1, 0)), WARPS)
        dquery *= scale * _by_token(q_factors, WARPS)
        dkey = _product(shared.states.permute((1, 0)), shared.dupdates.permute((1, 0)), WARPS)
        dkey *= -step * _by_token(k_factors, WARPS)
        to_state = _product(shared.dstates.permute((1, 0)), shared.errors.permute((1, 0)), WARPS) * step
        sync_warps()
        wanted = following.number < count
        _load_scans(sources, token_vectors, shared, factors, (turn + 1) % 2, following, scans_loaded, wanted, V)

        await_use(inputs_loaded, turn)
        clear_beyond(tile.length, (shared.q, shared.k, shared.g), WARPS)
        decay, _ = log_decay(_by_channel(shared.g, WARPS), bias, rate, bound, GATE)
        decay = to_shared(summable(gl.where(tokens < tile.length, decay, 0.0)))

        # `dsum` is the gradient of G, the running sum of the log decay. The last token's key reaches the state whole.
        from_start = gl.exp2(_since(zero - 1, decay, WARPS))
        dquery, dkey = dquery * from_start, dkey * from_start
        to_state *= gl.exp2(-_since(tile.length - 1, decay, WARPS))
        key = _by_channel(shared.k, WARPS)
        lost = gl.where(tokens < tile.length - 1, to_state * key, 0.0)
        dsum = dquery * _by_channel(shared.q, WARPS) + dkey * key - lost
        dkey, dtotal = dkey + to_state, dtotal + gl.sum(lost, 1)
        for above in range(-lowest + TOP_LEVEL + 1):
            level = TOP_LEVEL - above
            dquery, dkey, dsum = _add_level(level, level == lowest, shared, decay, dqk, dkk, dquery, dkey, dsum, WARPS)

        ddecay = gl.where(tokens < tile.length, _sum_onward(dsum, tile.length, WARPS) + dtotal[:, None], 0.0)
        raw = _by_channel(shared.g, WARPS)
        value, slope = log_decay(raw, bias, rate, bound, GATE)
        if GATE is not None:
            terms = dgate + tile.number.to(gl.int64) * (2 * K) + channels
            gl.store(terms, gl.sum(ddecay * slope, 1))
            gl.store(terms + K, gl.sum(ddecay * (value if GATE == "softplus" else slope * (raw + bias)), 1))
        ROWS: gl.constexpr = row_layout(K, WARPS)
        store_rows(dg + at * K, _by_row((ddecay * slope).to(dg.dtype.element_ty), ROWS), heads * K, tile.length)
        ddiagonal = scale * gl.convert_layout(ddiagonal, gl.SliceLayout(1, ROWS))[:, None]
        query_rows, key_rows = widen(shared.q.load(ROWS)), widen(shared.k.load(ROWS))
        dquery_rows = _by_row(dquery, ROWS) + ddiagonal * key_rows
        store_rows(dq + at * K, _across(dquery_rows, query_rows, q_factors), heads * K, tile.length)
        dkey_rows = _by_row(dkey, ROWS) + ddiagonal * query_rows
        store_rows(dk + at * K, _across(dkey_rows, key_rows, k_factors), heads * K, tile.length)
        sync_warps()


@gluon.jit
def _view(memory: gl.tuple, zero: gl.tensor) -> Tiles:
    return Tiles(*[buffer.index(zero) for buffer in memory])


@gluon.jit
def _locate(chunks: gl.tensor, number: gl.tensor, heads: gl.tensor, count: gl.tensor) -> _Tile:
    row = chunks + 4 * (gl.minimum(number, count - 1) // heads)
    return _Tile(number, number % heads, gl.load(row), gl.load(row + 1))


@gluon.jit
def _load_scans(
    sources: Tiles, token_vectors: gl.base_value, shared: Tiles, factors: gl.base_value, half: gl.tensor, tile: _Tile,
    barrier: gl.base_value, wanted: gl.tensor, V: gl.constexpr,
) -> None:  # fmt: skip
    """Start loading what the scans left for `tile`. Its tokens' factors, which serve longer, go into one `half`."""
    K: gl.constexpr = shared.states.shape[1]
    loaded = barrier.index(0)
    mbarrier.expect(loaded, (3 * CHUNK + 2 * K) * shared.states.shape[0] * 2 + 3 * CHUNK * 4, wanted)
    for index in gl.static_range(3):
        first = tile.number * (K + 4 * CHUNK) + K + index * CHUNK
        tma_load(token_vectors, [first], loaded, factors.index(half * 3 + index), wanted)
        tma_load(sources[3 + index], [tile.start, tile.head * V], loaded, shared[3 + index], wanted)
    tma_load(sources.states, [tile.number * V, 0], loaded, shared.states, wanted)
    tma_load(sources.dstates, [tile.number * V, 0], loaded, shared.dstates, wanted)


@gluon.jit
def _load_inputs(sources: Tiles, shared: Tiles, tile: _Tile, barrier: gl.base_value) -> None:
    K: gl.constexpr = shared.q.shape[1]
    loaded = barrier.index(0)
    mbarrier.expect(loaded, CHUNK * K * (4 + shared.g.dtype.primitive_bitwidth // 8))
    for index in gl.static_range(3):
        tma_load(sources[index], [tile.start, tile.head * K], loaded, shared[index])


@gluon.jit
def _values(
    shared: Tiles, steps: gl.base_value, q_factors: gl.base_value, k_factors: gl.base_value, dv: gl.tensor,
    dbeta: gl.tensor, heads: gl.tensor, length: gl.tensor, V: gl.constexpr, WARPS: gl.constexpr,
) -> gl.tensor:  # fmt: skip
    """Store the gradients of the values and of beta. Returns that of each token's own query times its key."""
    ROWS: gl.constexpr = row_layout(shared.dout.shape[1], WARPS)
    TOKENS: gl.constexpr = gl.SliceLayout(1, ROWS)
    step, tokens = steps.load(TOKENS), gl.arange(0, CHUNK, TOKENS)
    error, dupdate = widen(shared.errors.load(ROWS)), widen(shared.dupdates.load(ROWS))
    store_rows(dv, dupdate * step[:, None], heads * V, length)
    gl.store(dbeta + tokens * heads, k_factors.load(TOKENS) * gl.sum(dupdate * error, 1), tokens < length)
    return step * q_factors.load(TOKENS) * gl.sum(widen(shared.dout.load(ROWS)) * error, 1)


@gluon.jit
def _pairs(
    shared: Tiles, steps: gl.base_value, q_factors: gl.base_value, k_factors: gl.base_value, scale: gl.tensor,
    WARPS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """The gradients of a later query, and of a later key, times an earlier key: `[later, earlier]`."""
    LATER: gl.constexpr = gl.SliceLayout(1, _square(WARPS))
    zeros, errors = gl.zeros((CHUNK, CHUNK), gl.float32, _square(WARPS)), shared.errors.permute((1, 0))
    earlier = steps.load(gl.SliceLayout(0, _square(WARPS)))[None, :]
    dqk = warpgroup_mma(shared.dout, errors, zeros, use_acc=False) * (scale * q_factors.load(LATER))[:, None]
    dkk = warpgroup_mma(shared.dupdates, errors, zeros, use_acc=False)
    dkk *= (-steps.load(LATER) * k_factors.load(LATER))[:, None]
    return narrow(dqk * earlier), narrow(dkk * earlier)


@gluon.jit
def _add_level(
    level: gl.tensor, last: gl.tensor, shared: Tiles, decay: gl.base_value, dqk: gl.tensor, dkk: gl.tensor,
    dquery: gl.tensor, dkey: gl.tensor, dsum: gl.tensor, WARPS: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Add the pairs that one level serves.

    A pair adds to `dsum` at its later token exactly what it takes at its earlier one, since both terms are made of the
    same rounded factors.
    """
    i, j = indices(_square(WARPS))
    own = served(i, j, level, last)
    own_qk, own_kk = [to_shared(gl.where(own, pairs, gl.zeros_like(pairs))) for pairs in (dqk, dkk)]
    later = factor(_since(middle(i, level), decay, WARPS))
    early_key = left_operand(narrow(_by_channel(shared.k, WARPS) * reciprocal(later)))
    part = _product(early_key, own_qk.permute((1, 0)), WARPS)
    late_query = narrow(_by_channel(shared.q, WARPS) * later)
    dquery, dsum = dquery + part * later, dsum + part * widen(late_query)
    part = _product(early_key, own_kk.permute((1, 0)), WARPS)
    late_key = narrow(_by_channel(shared.k, WARPS) * later)
    dkey, dsum = dkey + part * later, dsum + part * widen(late_key)
    part = warpgroup_mma(left_operand(late_key), own_kk, _product(left_operand(late_query), own_qk, WARPS))
    earlier = -reciprocal(-later)  # in a form that the compiler computes again, since it has no registers to keep it
    return dquery, dkey + part * earlier, dsum - part * widen(narrow(_by_channel(shared.k, WARPS) * earlier))


@gluon.jit
def _since(token: gl.tensor, decay: gl.base_value, WARPS: gl.constexpr) -> gl.tensor:
    """`G_i - G_token` to the base 2, for each token i; `token` is one index, or one for each i."""
    i, term = indices(_square(WARPS))
    return _product(decay, to_shared(signs(i, term, token)).permute((1, 0)), WARPS)


@gluon.jit
def _sum_onward(x: gl.tensor, length: gl.tensor, WARPS: gl.constexpr) -> gl.tensor:
    """For each token, the sum of `x` over it and all later ones, with 16 bits of each term."""
    term, i = indices(_square(WARPS))
    onward, high = to_shared(narrow(gl.where(i <= gl.minimum(term, length), 1.0, 0.0))), narrow(x)
    return warpgroup_mma(left_operand(narrow(x - widen(high))), onward, _product(left_operand(high), onward, WARPS))


@gluon.jit
def _across(gradient: gl.tensor, x: gl.tensor, inverse_lengths: gl.base_value) -> gl.tensor:
    """Each row of `gradient` without its part along that row of `x`."""
    inverse = inverse_lengths.load(gl.SliceLayout(1, x.type.layout))
    return gradient - x * (gl.sum(gradient * x, 1) * inverse * inverse)[:, None]


@gluon.jit
def _product(left: gl.base_value, right: gl.base_value, WARPS: gl.constexpr) -> gl.tensor:
    return warpgroup_mma(left, right, gl.zeros((16 * WARPS, CHUNK), gl.float32, _wide(WARPS)), use_acc=False)


@gluon.jit
def _by_channel(tile: gl.base_value, WARPS: gl.constexpr) -> gl.tensor:
    return widen(tile.permute((1, 0)).load(_wide(WARPS)))


@gluon.jit
def _by_token(vector: gl.base_value, WARPS: gl.constexpr) -> gl.tensor:
    return vector.load(gl.SliceLayout(0, _wide(WARPS)))[None, :]


@gluon.jit
def _by_row(x: gl.tensor, ROWS: gl.constexpr) -> gl.tensor:
    return gl.convert_layout(x.permute(1, 0), ROWS)
