"""The forward pass of causal grouped-query attention, for heads of 64.

A program takes the same 64 queries of four heads that share their keys, so each key is loaded once for all four.
Each head has a group of warps, which go at their own pace: one's softmax runs beside another's products.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, mbarrier, tma, warpgroup_mma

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
_PARTS = gl.constexpr(
    gl.DistributedLinearLayout([[8, 0]], [[0, 1], [0, 2], [1, 0], [2, 0], [4, 0]], [[16, 0], [32, 0]], [], [64, 4])
)
"""`[64, 4]`: a number in each of the four threads that share a row."""
_STAGES, _AHEAD = gl.constexpr(4), gl.constexpr(2)


def attention_forward(q: Tensor, k: Tensor, v: Tensor, scale: float) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp. There are a multiple of 128 tokens, and of 4 heads in a group; `scale` > 0."""
    q, k, v = map(packed, (q, k, v))
    tokens, batch, heads, _ = q.shape
    out, lse = torch.empty_like(q), q.new_empty(batch, heads, tokens, dtype=torch.float32)
    with torch.cuda.device(q.device):
        _forward[(tokens // 64 * batch * heads // 4,)](
            *(tiles_of(tensor.view(tokens, -1), [64, 64]) for tensor in (q, out)),
            *(tiles_of(tensor.view(tokens, -1), [128, 64]) for tensor in (k, v)),
            *(lse, tokens // 64, float(scale), heads // k.shape[2]),
            num_warps=4,
            maxnreg=128,
        )
    return out, lse


class _Shared(NamedTuple):
    q: Any
    queries_loaded: Any
    k: Any
    v: Any
    loaded: Any
    emptied: Any


class _Place(NamedTuple):
    block: Any
    """Of 64 queries."""
    blocks: Any
    head: Any
    """The first of the four."""
    group: Any


@gluon.jit(do_not_specialize=["blocks"])
def _forward(
    q: gl.base_value, out: gl.base_value, k: gl.base_value, v: gl.base_value, lse: gl.tensor, blocks: gl.tensor,
    scale: gl.tensor, HEADS: gl.constexpr,
) -> None:  # fmt: skip
    head = gl.program_id(0) // blocks * 4
    place = _Place(blocks - 1 - gl.program_id(0) % blocks, blocks, head, head // HEADS)
    shared = _Shared(
        buffers(q, 4), barriers(1, 1), buffers(k, _STAGES), buffers(v, _STAGES), barriers(_STAGES, 1),
        barriers(_STAGES, 4),
    )  # fmt: skip
    fence_async_shared()
    loaded = shared.queries_loaded.index(0)
    mbarrier.expect(loaded, 4 * 64 * 64 * 2)
    for own in gl.static_range(4):
        tma.async_copy_global_to_shared(q, [place.block * 64, (head + own) * 64], loaded, shared.q.index(own))
    for step in range(_AHEAD):
        _fetch(shared, place, k, v, step)
    gl.warp_specialize(
        [
            (_attend, (shared, place, k, v, out, lse, scale, 0)),
            (_attend, (shared, place, k, v, out, lse, scale, 1)),
            (_attend, (shared, place, k, v, out, lse, scale, 2)),
            (_attend, (shared, place, k, v, out, lse, scale, 3)),
        ],
        [4, 4, 4],
        [128, 128, 128],
    )


@gluon.jit
def _fetch(shared: gl.base_value, place: gl.base_value, k: gl.base_value, v: gl.base_value, step: gl.tensor) -> None:
    """Steps go from the diagonal back to the first keys."""
    if step <= place.block // 2:
        await_room(shared.emptied, step)
        loaded, corner = shared.loaded.index(step % _STAGES), [(place.block // 2 - step) * 128, place.group * 64]
        mbarrier.expect(loaded, 2 * 128 * 64 * 2)
        tma.async_copy_global_to_shared(k, corner, loaded, shared.k.index(step % _STAGES))
        tma.async_copy_global_to_shared(v, corner, loaded, shared.v.index(step % _STAGES))


@gluon.jit
def _attend(
    shared: gl.base_value, place: gl.base_value, k: gl.base_value, v: gl.base_value, out: gl.base_value, lse: gl.tensor,
    scale: gl.tensor, OWN: gl.constexpr,
) -> None:  # fmt: skip
    q, rate = shared.q.index(OWN), scale * LOG2_E
    state = (
        gl.zeros((64, 64), gl.float32, SQUARE),
        gl.full((64,), -float("inf"), gl.float32, _ROWS),
        gl.zeros((64, 4), gl.float32, _PARTS),
    )
    await_use(shared.queries_loaded, 0)
    state = _step(shared, place, k, v, gl.to_tensor(0), state, rate, OWN, True)
    for step in range(1, place.block // 2 + 1):
        state = _step(shared, place, k, v, step, state, rate, OWN, False)
    sums, peak, parts = state
    total = gl.convert_layout(gl.sum(parts, 1), _ROWS, assert_trivial=True)
    q.store((sums * gl.convert_layout(1 / total, _OUT_ROWS, assert_trivial=True)[:, None]).to(q.dtype))
    fence_async_shared()
    gl.thread_barrier()
    tma.async_copy_shared_to_global(out, [place.block * 64, (place.head + OWN) * 64], q)
    at = ((place.head + OWN) * place.blocks + place.block).to(gl.int64) * 64 + gl.arange(0, 64, _ROWS)
    gl.store(lse + at, (peak + gl.log2(total)) / LOG2_E)
    tma.store_wait(0)


@gluon.jit
def _step(
    shared: gl.base_value, place: gl.base_value, k: gl.base_value, v: gl.base_value, step: gl.tensor,
    state: gl.base_value, rate: gl.tensor, OWN: gl.constexpr, DIAGONAL: gl.constexpr,
) -> Any:  # fmt: skip
    """`state` is the weighted sum of values, each row's largest logit to base 2, and each thread's sum of weights."""
    sums, peak, parts = state
    if OWN == 0:
        _fetch(shared, place, k, v, step + _AHEAD)
    await_use(shared.loaded, step)
    keys, values = shared.k.index(step % _STAGES), shared.v.index(step % _STAGES)
    logits = gl.zeros((64, 128), gl.float32, _LOGITS)
    logits = warpgroup_mma(shared.q.index(OWN), keys.permute((1, 0)), logits, use_acc=False)
    if DIAGONAL:
        last_seen = place.block % 2 * 64 + gl.arange(0, 64, _ROWS)
        seen = gl.arange(0, 128, gl.SliceLayout(0, _LOGITS))[None, :] <= last_seen[:, None]
        logits = gl.where(seen, logits, -float("inf"))
    higher = gl.maximum(peak, gl.max(logits, 1) * rate)
    weights, shrink = gl.exp2(logits * rate - higher[:, None]), gl.exp2(peak - higher)
    own = gl.convert_layout(gl.sum(gl.sum(weights.reshape(64, 16, 4, 2), 3), 1), _PARTS, assert_trivial=True)
    parts = parts * gl.convert_layout(shrink, gl.SliceLayout(1, _PARTS), assert_trivial=True)[:, None] + own
    sums *= gl.convert_layout(shrink, _OUT_ROWS, assert_trivial=True)[:, None]
    sums = warpgroup_mma(gl.convert_layout(weights.to(values.dtype), FACTOR), values, sums)
    gl.thread_barrier()
    mbarrier.arrive(shared.emptied.index(step % _STAGES))
    return sums, higher, parts
