"""The Triton kernel behind `MaxLogits`.

Each program takes a block of one head's queries, and recomputes their logits only if one of their log-sum-exps
exceeds the threshold. The decision is made on the GPU, so the host never waits.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from yunmo_megatron.attention.block import Block

_ROWS, _KEYS, _WIDTH = 128, 64, 64


def raise_max_logits(values: Tensor, threshold: float, q: Tensor, k: Tensor, lse: Tensor, block: Block) -> None:
    """Update `values`, fp32 `[h]`, in place. The arguments are the fields of `MaxLogits` and those of its `observe`."""
    q, k = (t if t.stride(-1) == 1 else t.contiguous() for t in (q, k))
    tokens, batch, heads, width = q.shape
    _max_logits[triton.cdiv(tokens, _ROWS), heads, batch](
        values,
        q,
        k,
        lse.contiguous(),
        block.documents.positions(q.device) if block.documents else None,
        *q.stride()[:3],
        *k.stride()[:3],
        tokens,
        len(k),
        block.window or len(k) + tokens,
        block.scale,
        threshold,
        HEADS_PER_GROUP=heads // k.shape[2],
        D=width,
        CAUSAL=block.causal,
        PRECISION="ieee" if q.dtype == torch.float32 else None,
        ROWS=_ROWS,
        KEYS=_KEYS,
        WIDTH=_WIDTH,
        num_stages=2,
    )


@triton.jit(do_not_specialize=["queries", "keys", "window"])
def _max_logits(
    values: tl.tensor, q: tl.tensor, k: tl.tensor, lse: tl.tensor, positions: tl.tensor, q_token: tl.tensor,
    q_batch: tl.tensor, q_head: tl.tensor, k_token: tl.tensor, k_batch: tl.tensor, k_head: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, window: tl.tensor, scale: tl.tensor, threshold: tl.tensor,
    HEADS_PER_GROUP: tl.constexpr, D: tl.constexpr, CAUSAL: tl.constexpr, PRECISION: tl.constexpr, ROWS: tl.constexpr,
    KEYS: tl.constexpr, WIDTH: tl.constexpr,
) -> None:  # fmt: skip
    first_row, head, sample = (tl.program_id(0) * ROWS, tl.program_id(1).to(tl.int64), tl.program_id(2).to(tl.int64))
    rows = first_row + tl.arange(0, ROWS)
    inside = rows < queries
    bound = tl.load(lse + (sample * tl.num_programs(1) + head) * queries + rows, inside, other=-float("inf"))
    if tl.max(bound) > threshold:
        first_key = tl.zeros((ROWS,), tl.int32)
        if positions is not None:
            first_key = rows - tl.load(positions + rows, inside, other=0).to(tl.int32)
        first_key = tl.maximum(first_key, rows + 1 - window)
        end = keys
        if CAUSAL:
            end = tl.minimum(keys, first_row + ROWS)
        q_rows = q + sample * q_batch + head * q_head + rows.to(tl.int64)[:, None] * q_token
        k_group = k + sample * k_batch + head // HEADS_PER_GROUP * k_head
        exact = tl.full((ROWS,), -float("inf"), tl.float32)
        for start in range(tl.min(first_key), end, KEYS):
            columns = start + tl.arange(0, KEYS)
            k_columns = k_group + columns.to(tl.int64)[None, :] * k_token
            logits = tl.zeros((ROWS, KEYS), tl.float32)
            for offset in tl.static_range(0, D, WIDTH):
                d = offset + tl.arange(0, WIDTH)
                left = tl.load(q_rows + d[None, :], inside[:, None] & (d[None, :] < D), other=0.0)
                right = tl.load(k_columns + d[:, None], (columns[None, :] < end) & (d[:, None] < D), other=0.0)
                logits = tl.dot(left, right, logits, input_precision=PRECISION)
            seen = (columns[None, :] >= first_key[:, None]) & (columns[None, :] < end)
            if CAUSAL:
                seen = seen & (columns[None, :] <= rows[:, None])
            exact = tl.maximum(exact, tl.max(tl.where(seen, logits * scale, -float("inf")), axis=1))
        bound = tl.where(bound > threshold, exact, bound)
    tl.atomic_max(values + head, tl.max(bound), sem="relaxed")
