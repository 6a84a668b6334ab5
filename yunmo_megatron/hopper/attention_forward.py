"""The forward pass of causal grouped-query attention, for a head dimension of 64.

A program takes the same 64 queries of four heads that share their keys, so each key is loaded once for all four.
Each head has its own group of four warps. The groups are not in step, so one's softmax overlaps another's products.
The softmax is the online one of FlashAttention, to base 2, over 128 keys a step.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

from yunmo_megatron.hopper.compat import sync_warps, tma_load, tma_store
from yunmo_megatron.hopper.launching import on_device, run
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

_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))
_ROWS, _OUT_ROWS = gl.constexpr(gl.SliceLayout(1, _LOGITS.value)), gl.constexpr(gl.SliceLayout(1, SQUARE.value))
_PER_THREAD = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
"""`[64, 4]`: one number in each of the four threads that share a row, so that a row's sum needs no shuffle a step."""
_STAGES, _AHEAD = gl.constexpr(4), gl.constexpr(2)
"""The number of buffers for keys and values, and how many steps ahead they are loaded."""


def attention_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output, `[s, b, heads, 64]`, and each row's log-sum-exp, `[b, heads, s]` in fp32.

    Args:
        q: `[s, b, heads, 64]`, where `s` is a multiple of 128.
        k: `[s, b, groups, 64]`, where `heads / groups` is a multiple of 4.
        v: The shape of `k`.
        scale: The factor of the logits, above 0.
    """
    q, k, v = map(packed, (q, k, v))
    tokens, batch, heads, _ = q.shape
    out, lse = torch.empty_like(q), q.new_empty(batch, heads, tokens, dtype=torch.float32)
    with on_device(q.device):
        run(
            _attention_forward,
            tokens // 64 * batch * heads // 4,
            *(tiles_of(tensor.view(tokens, -1), [64, 64]) for tensor in (q, out)),
            *(tiles_of(tensor.view(tokens, -1), [128, 64]) for tensor in (k, v)),
            *(lse, tokens // 64, float(scale), heads // k.shape[2]),
            num_warps=4,
            maxnreg=128,
        )
    return out, lse


class _Shared(NamedTuple):
    """A program's shared memory."""

    q: gl.shared_memory_descriptor
    """A tile for each head. It holds the head's output at the end."""
    queries_loaded: gl.shared_memory_descriptor
    k: gl.shared_memory_descriptor
    v: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    """For each stage of `k` and `v`: the copy engine has filled it."""
    emptied: gl.shared_memory_descriptor
    """For each stage: all four heads have read it."""


class _Work(NamedTuple):
    """The queries that a program computes. Heads and key-value groups are numbered through the whole batch."""

    block: gl.tensor
    """The index of its 64 queries, of `blocks`."""
    blocks: gl.tensor
    head: gl.tensor
    """The first of its four heads."""
    group: gl.tensor


@gluon.jit(do_not_specialize=["blocks"])
def _attention_forward(
    q: tma.tensor_descriptor, out: tma.tensor_descriptor, k: tma.tensor_descriptor, v: tma.tensor_descriptor,
    lse: gl.tensor, blocks: gl.tensor, scale: gl.tensor, HEADS_PER_GROUP: gl.constexpr,
) -> None:  # fmt: skip
    head = gl.program_id(0) // blocks * 4
    work = _Work(blocks - 1 - gl.program_id(0) % blocks, blocks, head, head // HEADS_PER_GROUP)
    shared = _Shared(
        buffers(q, 4), barriers(1, 1), buffers(k, _STAGES), buffers(v, _STAGES), barriers(_STAGES, 1),
        barriers(_STAGES, 4),
    )  # fmt: skip
    fence_async_shared()
    loaded = shared.queries_loaded.index(0)
    mbarrier.expect(loaded, 4 * 64 * 64 * 2)
    for member in gl.static_range(4):
        tma_load(q, [work.block * 64, (head + member) * 64], loaded, shared.q.index(member))
    for step in range(_AHEAD):
        _load_keys(shared, work, k, v, step)
    gl.warp_specialize(
        [
            (_attend_head, (shared, work, k, v, out, lse, scale, 0)),
            (_attend_head, (shared, work, k, v, out, lse, scale, 1)),
            (_attend_head, (shared, work, k, v, out, lse, scale, 2)),
            (_attend_head, (shared, work, k, v, out, lse, scale, 3)),
        ],
        [4, 4, 4],
        [128, 128, 128],
    )


@gluon.jit
def _load_keys(
    shared: _Shared, work: _Work, k: tma.tensor_descriptor, v: tma.tensor_descriptor, step: gl.tensor
) -> None:
    """Start loading a step's keys and values, if there is such a step. Steps go from the diagonal back to key 0."""
    if step <= work.block // 2:
        await_room(shared.emptied, step)
        loaded, corner = shared.loaded.index(step % _STAGES), [(work.block // 2 - step) * 128, work.group * 64]
        mbarrier.expect(loaded, 2 * 128 * 64 * 2)
        tma_load(k, corner, loaded, shared.k.index(step % _STAGES))
        tma_load(v, corner, loaded, shared.v.index(step % _STAGES))


@gluon.jit
def _attend_head(
    shared: _Shared, work: _Work, k: tma.tensor_descriptor, v: tma.tensor_descriptor, out: tma.tensor_descriptor,
    lse: gl.tensor, scale: gl.tensor, MEMBER: gl.constexpr,
) -> None:  # fmt: skip
    """One group of warps: all steps of head `work.head + MEMBER`. The first group also loads for the other three."""
    q, log2_scale = shared.q.index(MEMBER), scale * LOG2_E
    state = (
        gl.zeros((64, 64), gl.float32, SQUARE),
        gl.full((64,), -float("inf"), gl.float32, _ROWS),
        gl.zeros((64, 4), gl.float32, _PER_THREAD),
    )
    await_use(shared.queries_loaded, 0)
    state = _attend_keys(shared, work, k, v, gl.to_tensor(0), state, log2_scale, MEMBER, True)
    for step in range(1, work.block // 2 + 1):
        state = _attend_keys(shared, work, k, v, step, state, log2_scale, MEMBER, False)
    sums, row_max, totals = state
    total = gl.convert_layout(gl.sum(totals, 1), _ROWS, assert_trivial=True)
    q.store((sums * gl.convert_layout(1 / total, _OUT_ROWS, assert_trivial=True)[:, None]).to(q.dtype))
    fence_async_shared()
    sync_warps()
    tma_store(out, [work.block * 64, (work.head + MEMBER) * 64], q)
    offsets = ((work.head + MEMBER) * work.blocks + work.block).to(gl.int64) * 64 + gl.arange(0, 64, _ROWS)
    gl.store(lse + offsets, (row_max + gl.log2(total)) / LOG2_E)
    tma.store_wait(0)


@gluon.jit
def _attend_keys(
    shared: _Shared, work: _Work, k: tma.tensor_descriptor, v: tma.tensor_descriptor, step: gl.tensor, state: gl.tuple,
    log2_scale: gl.tensor, MEMBER: gl.constexpr, DIAGONAL: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:  # fmt: skip
    """Attend to 128 more keys, and return the new `state`.

    It holds the weighted sum of values, each row's largest logit to base 2, and each thread's sum of weights.
    """
    sums, row_max, totals = state
    if MEMBER == 0:
        _load_keys(shared, work, k, v, step + _AHEAD)
    await_use(shared.loaded, step)
    keys, values = shared.k.index(step % _STAGES), shared.v.index(step % _STAGES)
    logits = gl.zeros((64, 128), gl.float32, _LOGITS)
    logits = warpgroup_mma(shared.q.index(MEMBER), keys.permute((1, 0)), logits, use_acc=False)
    if DIAGONAL:
        last_seen = work.block % 2 * 64 + gl.arange(0, 64, _ROWS)
        seen = gl.arange(0, 128, gl.SliceLayout(0, _LOGITS))[None, :] <= last_seen[:, None]
        logits = gl.where(seen, logits, -float("inf"))
    new_max = gl.maximum(row_max, gl.max(logits, 1) * log2_scale)
    weights, rescale = gl.exp2(logits * log2_scale - new_max[:, None]), gl.exp2(row_max - new_max)
    added = gl.convert_layout(gl.sum(gl.sum(weights.reshape(64, 16, 4, 2), 3), 1), _PER_THREAD, assert_trivial=True)
    totals = totals * gl.convert_layout(rescale, gl.SliceLayout(1, _PER_THREAD), assert_trivial=True)[:, None] + added
    sums *= gl.convert_layout(rescale, _OUT_ROWS, assert_trivial=True)[:, None]
    sums = warpgroup_mma(gl.convert_layout(weights.to(values.dtype), FACTOR), values, sums)
    sync_warps()
    mbarrier.arrive(shared.emptied.index(step % _STAGES))
    return sums, new_max, totals
