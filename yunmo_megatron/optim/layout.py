"""Finding the logical matrices inside a stored weight.

One weight may fuse several matrices, such as Q, K and V, or gate and up, and tensor parallelism shards it. Muon
orthogonalizes each logical matrix separately and whole, so it needs to know where this rank's rows of each are.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from torch import Tensor

from yunmo_megatron.optim.plan import Matrix


@dataclass(frozen=True)
class Part:
    """Where this rank's shard of one logical matrix lies in a stored weight."""

    matrix: Matrix
    rows: slice
    """The matrix's rows within each block."""
    blocks: int = 1
    """The number of equal blocks that the stored rows form, such as the query groups of a fused QKV weight."""

    def of(self, stored: Tensor) -> Tensor:
        """This part of `stored`, as a view `[blocks, rows, columns]`. `stored` is the weight, or shaped like it."""
        return stored.view(self.blocks, -1, stored.shape[-1])[:, self.rows]

    def runs(self, shape: Sequence[int]) -> tuple[int, int, int] | None:
        """Its rows in a weight of this `shape`: the first, the length of each run, and the distance between runs."""
        rows = range(step := shape[0] // self.blocks)[self.rows]
        return (rows.start, len(rows), step) if len(shape) == 2 else None

    def put(self, stored: Tensor, piece: Tensor) -> None:
        """Nothing: `piece`, from `of(stored)`, is a view. A `Piece` may have to copy it back."""


def weight_parts(
    shape: Sequence[int],
    *,
    split: Literal[0, 1] | None = None,
    rank: int = 0,
    ranks: int = 1,
    sections: Sequence[int] | None = None,
) -> list[Part]:
    """One `Part` for each logical matrix in a 2-D weight.

    Args:
        shape: `(rows, columns)` of the shard that this rank stores.
        split: The dimension that is sharded evenly over the ranks; None if the weight is replicated.
        rank: This rank's index in the group.
        ranks: The size of the group.
        sections: The numbers of rows that the logical matrices take in turn, in a pattern that repeats through the
            whole weight. For Megatron's fused QKV it is one query group's `[q_rows, k_rows, v_rows]`. None means
            a single matrix.
    """
    rows, columns = shape
    sections = sections or [rows]
    period, row_ranges = sum(sections), list(pairwise([0, *accumulate(sections)]))
    if ranks == 1:
        split = None
    if rows % period == 0:
        blocks, parts = rows // period, []
        for start, stop in row_ranges:
            whole_shape = [blocks * (stop - start), columns]
            shares = () if split is None else (whole_shape[split],) * ranks
            if split is not None:
                whole_shape[split] *= ranks
            parts.append(Part(Matrix(whole_shape[0], whole_shape[1], split, shares), slice(start, stop), blocks))
        return parts
    if split != 0 or period % rows:
        raise ValueError(f"a shard of {rows} rows neither repeats the sections {list(sections)} nor divides their sum")

    def local_rows(peer: int, start: int, stop: int) -> slice:  # several ranks share each repeat of the pattern
        offset = peer * rows % period
        return slice(min(rows, max(0, start - offset)), min(rows, max(0, stop - offset)))

    parts = []
    for row_range in row_ranges:
        shares = tuple(local_rows(peer, *row_range).stop - local_rows(peer, *row_range).start for peer in range(ranks))
        parts.append(Part(Matrix(sum(shares), columns, 0, shares), local_rows(rank, *row_range)))
    return parts
