"""The gradients of all experts' weights in one launch, added to their fp32 buffers. Either operand may be gathered."""

from collections.abc import Sequence
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from yunmo_megatron.fused.experts import offsets_of

TILE: dict[str, Any] = {"DOWN": 128, "ACROSS": 256, "DEPTH": 64, "num_warps": 8}
STAGES = {False: 4, True: 7}
"""By whether rows are gathered: their indices then take half of the stages."""


def add_weight_gradients(
    totals: Sequence[Tensor], left: Tensor, right: Tensor, edges: Tensor, sources: tuple[Tensor | None, Tensor | None]
) -> None:
    """`totals[i] += left[rows].T @ right[rows]`, for the rows from `edges[i]` up to `edges[i + 1]`.

    Args:
        totals: Each fp32 `[m, n]`.
        left: Contiguous `[rows, m]`.
        right: Contiguous `[rows, n]`.
        edges: int32 `[experts + 1]`.
        sources: For `left` and for `right`: int32 `[rows]` to take that matrix's rows by this index, or None.
    """
    (offsets, aligned), (height, width) = offsets_of(totals), totals[0].shape
    _add_weight_gradients[-(-height // TILE["DOWN"]) * -(-width // TILE["ACROSS"]), len(totals)](
        totals[0], offsets, left, right, *sources, edges, HEIGHT=height, WIDTH=width, ALIGNED=aligned, **TILE,
        num_stages=STAGES[any(index is not None for index in sources)],
    )  # fmt: skip


@triton.jit
def _add_weight_gradients(
    first: tl.tensor, offsets: tl.tensor, left: tl.tensor, right: tl.tensor, left_sources: tl.tensor,
    right_sources: tl.tensor, edges: tl.tensor, HEIGHT: tl.constexpr, WIDTH: tl.constexpr, ALIGNED: tl.constexpr,
    DOWN: tl.constexpr, ACROSS: tl.constexpr, DEPTH: tl.constexpr,
) -> None:  # fmt: skip
    expert, tile = tl.program_id(1), tl.program_id(0)
    low, high = tl.load(edges + expert), tl.load(edges + expert + 1)
    if low == high:
        return
    down = tile // tl.cdiv(WIDTH, ACROSS) * DOWN + tl.arange(0, DOWN)
    across = tile % tl.cdiv(WIDTH, ACROSS) * ACROSS + tl.arange(0, ACROSS)
    sums = tl.zeros((DOWN, ACROSS), tl.float32)
    for start in range(low, high, DEPTH):
        rows = start + tl.arange(0, DEPTH)
        outer = _take(left, left_sources, rows, high, down, HEIGHT)
        sums = tl.dot(tl.trans(outer), _take(right, right_sources, rows, high, across, WIDTH), sums)
    offset = tl.load(offsets + expert)
    if ALIGNED:
        offset = offset // 8 * 8  # changes nothing, but lets the compiler use 16-byte accesses
    # No other program touches these entries, so the result repeats; the atomic only spares a wait for the old values.
    inside = (down[:, None] < HEIGHT) & (across[None, :] < WIDTH)
    tl.atomic_add(first + offset + down[:, None] * WIDTH + across[None, :], sums, inside, sem="relaxed")


@triton.jit
def _take(
    matrix: tl.tensor, sources: tl.tensor, rows: tl.tensor, end: tl.tensor, columns: tl.tensor, WIDTH: tl.constexpr
) -> tl.tensor:
    inside = rows[:, None] < end
    if sources is not None:
        rows = tl.load(sources + rows, rows < end, 0)
    if WIDTH % columns.shape[0]:
        inside &= columns[None, :] < WIDTH
    return tl.load(matrix + rows[:, None].to(tl.int64) * WIDTH + columns[None, :], inside, 0.0)
