"""The backward pass of causal grouped-query attention, for a head dimension of 64 or 128.

A program owns 128 keys of one key-value head, and visits each block of 64 queries of that group that sees them.
Two groups of warps take 64 keys each, and keep the gradients of those keys and values in registers. A third takes the
logits' gradient from both through shared memory, and adds the queries' gradient to an fp32 buffer.
All tiles of logits are transposed: rows are keys, and columns are queries.

With heads of 128 the two gradients fill most of the registers. So the keys and values stay in shared memory, and the
attention weights are kept in bf16 alone, in the registers that the logits then leave to the weights' gradient.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from yunmo_megatron.hopper.compat import COPIES_REGISTER_OPERANDS, sync_warps, tma_load
from yunmo_megatron.hopper.instructions import narrow, widen
from yunmo_megatron.hopper.shared import (
    FACTOR,
    LOG2_E,
    SQUARE,
    await_room,
    await_use,
    barriers,
    buffers,
    packed,
    tiles_of,
)

_KEYS, _QUERIES = gl.constexpr(gl.SliceLayout(1, SQUARE.value)), gl.constexpr(gl.SliceLayout(0, SQUARE.value))
_FLAT = gl.constexpr(gl.BlockedLayout([4], [32], [4], [0]))
_STAGES, _SLOTS = gl.constexpr(4), gl.constexpr(2)
"""The number of buffers for a step's inputs, and for its logits' gradient."""
_NO_WINDOW = gl.constexpr(2**31 - 1)
_PROGRAMS_IN_ORDER = 256
"""Programs start longest first, within batches of about this many. More would not share their queries in L2."""


def attention_backward(
    dout: Tensor, q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, scale: float, window: int | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of `q`, `k` and `v`. That of `q` is summed by atomics, so its last bits vary between calls.

    Args:
        dout: The gradient of `out`.
        q: `[s, b, heads, d]`, where `s` is a multiple of 128 and `d` is 64 or 128.
        k: `[s, b, groups, d]`, where `groups` divides `heads`.
        v: The shape of `k`.
        out: The forward pass's output, in the shape of `q`.
        lse: The forward pass's log-sum-exp, `[b, heads, s]` in fp32.
        scale: The factor of the logits.
        window: If given, a query sees only so many tokens, itself included.
    """
    dout, q, k, v, out = map(packed, (dout, q, k, v, out))
    heads, groups, blocks = q.shape[1] * q.shape[2], k.shape[1] * k.shape[2], len(q) // 64
    row_terms, dq_sums, width = lse.new_empty(2 * lse.numel()), lse.new_empty(q.numel()), q.shape[3]
    dq, dk, dv = map(torch.empty_like, (q, k, v))
    with torch.cuda.device(q.device):
        _prepare_rows[(heads * blocks,)](out, dout, lse.contiguous(), row_terms, dq_sums, heads, blocks, width)
        _attention_backward[(groups * blocks // 2,)](
            *(tiles_of(tensor.view(len(q), -1), [64, width]) for tensor in (q, v, dout)),
            *(tiles_of(k.view(len(q), -1), [64, 64]), tiles_of(row_terms, [64]), dq_sums, dk, dv),
            *(blocks, groups, max(1, 2 * _PROGRAMS_IN_ORDER // blocks), float(scale), window, heads // groups),
            num_warps=4,
            maxnreg=168,
        )
        _store_dq[heads * blocks, width // 64](dq_sums, dq, heads, blocks, float(scale), width)
    return dq, dk, dv


@triton.jit(do_not_specialize=["heads", "blocks"])
def _prepare_rows(
    out: tl.tensor, dout: tl.tensor, lse: tl.tensor, row_terms: tl.tensor, dq_sums: tl.tensor, heads: tl.tensor,
    blocks: tl.tensor, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    """For one block of queries, write its log-sum-exp to base 2 and its `sum(out * dout)`, and zero its gradient."""
    program, index = tl.program_id(0).to(tl.int64), tl.arange(0, 64)
    head, block = program % heads, program // heads
    offsets = ((block * 64 + index)[:, None] * heads + head) * WIDTH + tl.arange(0, WIDTH)[None, :]
    tile = head * blocks + block
    dots = tl.sum(tl.load(out + offsets).to(tl.float32) * tl.load(dout + offsets).to(tl.float32), 1)
    tl.store(row_terms + tile * 128 + index, tl.load(lse + tile * 64 + index) * LOG2_E)
    tl.store(row_terms + tile * 128 + 64 + index, dots)
    tl.store(dq_sums + tile * 64 * WIDTH + tl.arange(0, 64 * WIDTH), 0.0)


@triton.jit(do_not_specialize=["heads", "blocks"])
def _store_dq(
    dq_sums: tl.tensor, dq: tl.tensor, heads: tl.tensor, blocks: tl.tensor, scale: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Scale 64 channels of a block of `dq_sums`, undo the order that `_query_gradients` left, and store it as bf16."""
    program, channel, index = tl.program_id(0).to(tl.int64), tl.program_id(1) * 64, tl.arange(0, 64)
    head, block = program % heads, program // heads
    flat = tl.load(dq_sums + ((head * blocks + block) * WIDTH + channel) * 64 + tl.arange(0, 4096)) * scale
    tile = flat.to(dq.dtype.element_ty).reshape(8, 4, 8, 4, 2, 2).permute(0, 3, 5, 1, 4, 2).reshape(64, 64)
    tl.store(dq + ((block * 64 + index)[:, None] * heads + head) * WIDTH + channel + index[None, :], tile)


class _Shared(NamedTuple):
    """A program's shared memory."""

    k: gl.shared_memory_descriptor
    """For each 64 channels, a tile of each group's keys."""
    v: gl.shared_memory_descriptor
    keys_loaded: gl.shared_memory_descriptor
    q: gl.shared_memory_descriptor
    dout: gl.shared_memory_descriptor
    lse: gl.shared_memory_descriptor
    dots: gl.shared_memory_descriptor
    """Each query's `sum(out * dout)`."""
    loaded: gl.shared_memory_descriptor
    """For each stage of `q`, `dout`, `lse` and `dots`: the copy engine has filled it."""
    dlogits: gl.shared_memory_descriptor
    """For each slot, a tile from each of the two groups of warps that hold keys."""
    filled: gl.shared_memory_descriptor
    """For each slot: both tiles are written."""
    emptied: gl.shared_memory_descriptor
    """For each slot: the third group has read them."""


class _Walk(NamedTuple):
    """The queries that a program visits. `_place` says which each step takes."""

    head: gl.tensor
    first: gl.tensor
    end: gl.tensor
    """The block after its last."""
    blocks: gl.tensor
    """The number of blocks of 64 in the sequence."""
    window: gl.tensor
    steps: gl.tensor
    forwards: gl.tensor
    """The steps that go forwards from `first`: all, or two blocks' worth. The rest go back from `end`."""
    masked: gl.tensor
    """The steps that need a mask. They come first: two blocks on the diagonal, then three at a window's far edge."""
    parts: gl.tensor
    """The head dimension over 64. If the compiler knew it, it would unroll a loop and run out of registers."""


@gluon.jit(do_not_specialize=["blocks", "groups", "together", "window"])
def _attention_backward(
    q: tma.tensor_descriptor, v: tma.tensor_descriptor, dout: tma.tensor_descriptor, k: tma.tensor_descriptor,
    row_terms: tma.tensor_descriptor, dq_sums: gl.tensor, dk: gl.tensor, dv: gl.tensor, blocks: gl.tensor,
    groups: gl.tensor, together: gl.tensor, scale: gl.tensor, window: gl.tensor, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    """`HEADS` query heads share a key-value head. The programs of `together` key-value heads are interleaved.

    Programs that start together and go back from the sequence's end read the same queries at the same time. Going
    forwards, heads of 128 would lie further apart than L2 holds.
    """
    WIDTH: gl.constexpr = q.block_shape[1]
    REGISTERS: gl.constexpr = 200 if WIDTH == 64 else 216
    span = together * (blocks // 2)
    earlier, within = gl.program_id(0) // span * together, gl.program_id(0) % span
    present = gl.minimum(together, groups - earlier)
    group, first = earlier + within % present, within // present * 2
    if window is None:
        end, reach, masked = blocks, gl.to_tensor(_NO_WINDOW), gl.to_tensor(2 * HEADS)
    else:
        end, reach = gl.minimum(blocks, first + gl.cdiv(window + 127, 64)), window
        masked = gl.minimum(end - first, 5) * HEADS
    steps, parts = (end - first) * HEADS, gl.minimum(blocks, WIDTH // 64)
    forwards = steps if WIDTH == 64 and window is None else gl.to_tensor(2 * HEADS)
    walk = _Walk(group * HEADS, first, end, blocks, reach, steps, forwards, masked, parts)
    shared = _Shared(
        buffers(k, WIDTH // 32), buffers(v, 2), barriers(1, 1), buffers(q, _STAGES), buffers(dout, _STAGES),
        buffers(row_terms, _STAGES), buffers(row_terms, _STAGES), barriers(_STAGES, 1), buffers(k, 2 * _SLOTS),
        barriers(_SLOTS, 2), barriers(_SLOTS, 1),
    )  # fmt: skip
    fence_async_shared()
    loaded = shared.keys_loaded.index(0)
    mbarrier.expect(loaded, 4 * 64 * WIDTH * 2)
    for half in gl.static_range(2):
        for part in gl.static_range(WIDTH // 64):
            tma_load(k, [(first + half) * 64, group * WIDTH + part * 64], loaded, shared.k.index(2 * part + half))
        tma_load(v, [(first + half) * 64, group * WIDTH], loaded, shared.v.index(half))
    start = (first.to(gl.int64) * 64 * groups + group) * WIDTH
    gl.warp_specialize(
        [
            (_query_gradients, (shared, walk, (q, dout, row_terms), dq_sums, HEADS)),
            (_key_gradients, (shared, walk, dk + start, dv + start, groups * WIDTH, scale, 0, HEADS)),
            (_key_gradients, (shared, walk, dk + start, dv + start, groups * WIDTH, scale, 1, HEADS)),
        ],
        [4, 4],
        [REGISTERS, REGISTERS],
    )


@gluon.jit
def _place(walk: _Walk, step: gl.tensor, HEADS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """A step's head and block of queries."""
    block = gl.where(step < walk.forwards, walk.first + step // HEADS, walk.end + 1 - step // HEADS)
    return walk.head + step % HEADS, block


@gluon.jit
def _key_gradients(
    shared: _Shared, walk: _Walk, dk_out: gl.tensor, dv_out: gl.tensor, stride: gl.tensor,
    scale: gl.tensor, HALF: gl.constexpr, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    """One group of warps: the gradients of 64 keys and values."""
    WIDTH: gl.constexpr = shared.q.shape[2]
    SUMS: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, WIDTH, 16])
    await_use(shared.keys_loaded, 0)
    k, v = shared.k.index(HALF), shared.v.index(HALF)
    dk, dv = gl.zeros((64, WIDTH), gl.float32, SUMS), gl.zeros((64, WIDTH), gl.float32, SUMS)
    if WIDTH == 64:
        k = k.load(FACTOR)
        if not COPIES_REGISTER_OPERANDS:  # with copies of both, the loop would spill
            v = v.load(FACTOR)
    for step in range(walk.masked):
        lead = (_place(walk, step, HEADS)[1] - walk.first - HALF) * 64
        dk, dv = _add_queries(shared, step, k, v, dk, dv, scale, lead, walk.window, HALF)
    for step in range(walk.masked, walk.steps):
        dk, dv = _add_queries(shared, step, k, v, dk, dv, scale, None, None, HALF)
    keys = (HALF * 64 + gl.arange(0, 64, gl.SliceLayout(1, SUMS))).to(gl.int64)
    offsets = keys[:, None] * stride + gl.arange(0, WIDTH, gl.SliceLayout(0, SUMS))[None, :]
    gl.store(dk_out + offsets, (dk * scale).to(k.dtype))
    gl.store(dv_out + offsets, dv.to(k.dtype))


@gluon.jit
def _add_queries(
    shared: _Shared, step: gl.tensor, k: gl.base_value, v: gl.base_value, dk: gl.tensor, dv: gl.tensor,
    scale: gl.tensor, lead: gl.base_value, window: gl.base_value, HALF: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:  # fmt: skip
    """Add one block of queries to `dk` and `dv`, and pass the logits' gradient on.

    `k`, the keys' first 64 channels, and `v` are in registers or in shared memory. `lead` is how far the first query
    lies after the first key, or None where every query sees every key.
    """
    WIDE: gl.constexpr = shared.q.shape[2] > 64
    LEFT: gl.constexpr = gl.DotOperandLayout(0, dk.type.layout, 2)
    await_use(shared.loaded, step)
    q, dout = shared.q.index(step % _STAGES), shared.dout.index(step % _STAGES)
    zeros = gl.zeros((64, 64), gl.float32, SQUARE)
    logits = warpgroup_mma(k, (q.slice(0, 64, 1) if WIDE else q).permute((1, 0)), zeros, use_acc=False, is_async=True)
    if WIDE:
        logits = warpgroup_mma(shared.k.index(2 + HALF), q.slice(64, 64, 1).permute((1, 0)), logits, is_async=True)
    else:
        dweights = warpgroup_mma(v, dout.permute((1, 0)), zeros, use_acc=False, is_async=True)
    lse = shared.lse.index(step % _STAGES).load(_QUERIES)
    weights = gl.exp2(warpgroup_mma_wait(0 if WIDE else 1, deps=[logits]) * (scale * LOG2_E) - lse[None, :])
    if lead is not None:
        distances = lead + gl.arange(0, 64, _QUERIES)[None, :] - gl.arange(0, 64, _KEYS)[:, None]
        weights = gl.where(distances.to(gl.uint32) < window.to(gl.uint32), weights, 0.0)  # a negative one wraps round
    if WIDE:
        weights = narrow(weights)
        dweights = warpgroup_mma(v, dout.permute((1, 0)), zeros, use_acc=False, is_async=True)
    dv = warpgroup_mma(gl.convert_layout(weights.to(q.dtype), LEFT), dout, dv, is_async=True)
    dots = shared.dots.index(step % _STAGES).load(_QUERIES)
    dweights = warpgroup_mma_wait(1, deps=[dweights])
    dlogits = (widen(weights) * (dweights - dots[None, :])).to(q.dtype)
    dk = warpgroup_mma(gl.convert_layout(dlogits, LEFT), q, dk, is_async=True)
    await_room(shared.emptied, step)
    shared.dlogits.index(step % _SLOTS * 2 + HALF).store(dlogits)
    fence_async_shared()
    sync_warps()
    mbarrier.arrive(shared.filled.index(step % _SLOTS))
    return warpgroup_mma_wait(0, deps=[dk, dv])


@gluon.jit
def _load_queries(
    shared: _Shared, walk: _Walk, sources: gl.tuple, step: gl.tensor, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    """Start loading a step's queries, output gradients and row terms, if there is such a step."""
    WIDTH: gl.constexpr = shared.q.shape[2]
    q, dout, row_terms = sources
    stage, wanted = step % _STAGES, step < walk.steps
    head, block = _place(walk, step, HEADS)
    loaded, terms = shared.loaded.index(stage), (head * walk.blocks + block) * 128
    mbarrier.expect(loaded, 2 * 64 * WIDTH * 2 + 2 * 64 * 4, wanted)
    tma_load(q, [block * 64, head * WIDTH], loaded, shared.q.index(stage), wanted)
    tma_load(dout, [block * 64, head * WIDTH], loaded, shared.dout.index(stage), wanted)
    tma_load(row_terms, [terms], loaded, shared.lse.index(stage), wanted)
    tma_load(row_terms, [terms + 64], loaded, shared.dots.index(stage), wanted)


@gluon.jit
def _query_gradients(
    shared: _Shared, walk: _Walk, sources: gl.tuple, dq_sums: gl.tensor, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    """The third group of warps: it loads for all three, and adds each step's transposed `dq` to `dq_sums`."""
    WIDTH: gl.constexpr = shared.q.shape[2]
    for step in range(_STAGES - 1):
        _load_queries(shared, walk, sources, step, HEADS)
    await_use(shared.keys_loaded, 0)
    if WIDTH == 64:
        first, second = shared.k.index(0).permute((1, 0)).load(FACTOR), shared.k.index(1).permute((1, 0)).load(FACTOR)
    for step in range(walk.steps):
        await_use(shared.filled, step)
        head, block = _place(walk, step, HEADS)
        for part in range(1 if WIDTH == 64 else walk.parts):
            if WIDTH > 64:
                first, second = shared.k.index(2 * part).permute((1, 0)), shared.k.index(2 * part + 1).permute((1, 0))
            slot, dq = step % _SLOTS, gl.zeros((64, 64), gl.float32, SQUARE)
            dq = warpgroup_mma(first, shared.dlogits.index(2 * slot), dq, use_acc=False, is_async=True)
            dq = warpgroup_mma(second, shared.dlogits.index(2 * slot + 1), dq, is_async=True)
            if part == 0:
                _load_queries(shared, walk, sources, step + _STAGES - 1, HEADS)  # the previous step's stage is free
            dq = warpgroup_mma_wait(0, deps=[dq])
            if part == WIDTH // 64 - 1:
                sync_warps()
                mbarrier.arrive(shared.emptied.index(slot))
            # In the order of the registers, so that each thread adds four neighbouring numbers at once.
            flat = dq.reshape(4, 2, 8, 8, 4, 2).permute(3, 0, 2, 4, 1, 5).reshape(4096)
            start = (head * walk.blocks + block).to(gl.int64) * (64 * WIDTH) + part * 4096
            pointers = dq_sums + start + gl.arange(0, 4096, _FLAT)
            gl.atomic_add(pointers, gl.convert_layout(flat, _FLAT, assert_trivial=True), sem="relaxed")
