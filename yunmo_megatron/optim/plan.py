"""Balancing Muon's work over ranks: which rank orthogonalizes which matrix, and in which communication bucket.

Planning is deterministic and does not communicate, so every rank arrives at the same plan.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Literal, NamedTuple

from yunmo_megatron.optim.iteration import rounds, uses_gram_form

BUCKET_ELEMENTS = 1 << 27
"""The default for the number of matrix elements that a rank orthogonalizes at one time."""
_FLOPS_PER_REDUCED_ELEMENT = 8000
"""The cost of communication: roughly the FLOPs that an H100 does while NVLink all-reduces one 16-bit number."""
_MOST_SHARED = 16


class Tile(NamedTuple):
    """The rectangle of a logical matrix that one rank holds."""

    rows: range
    columns: range


@dataclass(frozen=True)
class Matrix:
    """The whole shape of a logical matrix, such as a layer's Q projection, and how it is sharded over a group."""

    rows: int
    columns: int
    split: Literal[0, 1] | None = None
    """The dimension along which it is sharded; None if every rank holds all of it."""
    shares: tuple[int, ...] = ()
    """Each rank's number of rows or columns along that dimension."""
    grid: tuple[Tile, ...] = field(default=(), hash=False)
    """Each rank's tile, in place of `split` and `shares`, if both dimensions are sharded or shards have replicas."""

    @classmethod
    def of_tiles(cls, tiles: Sequence[Tile]) -> "Matrix":
        """The matrix of which each rank holds one of `tiles`, in the simplest form that says so."""
        rows, columns = (max(side.stop for side in sides) for sides in zip(*tiles, strict=True))
        if set(tiles) == {Tile(range(rows), range(columns))}:
            return cls(rows, columns)
        by_rows = cls(rows, columns, 0, tuple(len(tile.rows) for tile in tiles))
        by_columns = cls(rows, columns, 1, tuple(len(tile.columns) for tile in tiles))
        simple = (matrix for matrix in (by_rows, by_columns) if matrix.tiles(len(tiles)) == tuple(tiles))
        return next(simple, cls(rows, columns, grid=tuple(tiles)))

    @property
    def replicated(self) -> bool:
        """Whether every rank holds all of it."""
        return self.split is None and not self.grid

    @property
    def wide_shape(self) -> tuple[int, int]:
        """`(shorter side, longer side)`: the shape on which the iteration works."""
        return min(self.rows, self.columns), max(self.rows, self.columns)

    @property
    def tall(self) -> bool:
        """Whether the iteration works on its transpose. A square matrix is transposed if its rows are sharded."""
        return self.rows > self.columns or (self.rows == self.columns and self.split == 0)

    def piece(self, rank: int) -> tuple[int, int]:
        """The shape `(rows, columns)` of the shard that `rank` holds."""
        if self.grid:
            return len(self.grid[rank].rows), len(self.grid[rank].columns)
        return (
            self.shares[rank] if self.split == 0 else self.rows,
            self.shares[rank] if self.split == 1 else self.columns,
        )

    def tiles(self, ranks: int) -> tuple[Tile, ...]:
        """The tile of each of the group's `ranks`."""
        rows, columns = range(self.rows), range(self.columns)
        if self.split is None:
            return self.grid or (Tile(rows, columns),) * ranks
        shards = (range(end - size, end) for size, end in zip(self.shares, accumulate(self.shares), strict=True))
        return tuple(Tile(shard, columns) if self.split == 0 else Tile(rows, shard) for shard in shards)

    def sends(self, rank: int, owner: int) -> bool:
        """Whether `rank` sends its shard to `owner`. Of the replicas of a shard, only one near the owner does."""
        if 0 in self.piece(rank):
            return False
        if not self.grid:
            return self.split is not None or rank == owner
        if self.grid[rank] == self.grid[owner]:
            return rank == owner
        holders = self._holders[self.grid[rank]]
        return rank == holders[owner * len(holders) // len(self.grid)]

    @functools.cached_property
    def _holders(self) -> dict[Tile, list[int]]:
        holders: dict[Tile, list[int]] = {}
        for rank, tile in enumerate(self.grid):
            holders.setdefault(tile, []).append(rank)
        return holders


@dataclass(frozen=True)
class OrthogonalizationPlan:
    """The assignment of matrices to ranks. A matrix's owner is the rank that gathers and orthogonalizes it."""

    buckets: tuple[tuple[tuple[int, ...], ...], ...]
    """`buckets[bucket][rank]` holds the indices of the matrices that the rank owns in that bucket."""
    shared: tuple[int, ...]
    """The indices of the matrices that have no owner: they stay sharded, and all ranks iterate on them together."""
    loads: tuple[float, ...]
    """Each rank's work, in floating-point operations."""


Plan = OrthogonalizationPlan
"""An alias, for programs that import this name."""


def flops(matrix: Matrix, steps: int = 5, ranks: int = 1) -> float:
    """One rank's floating-point operations to orthogonalize `matrix`. A symmetric product counts as half a product.

    Args:
        matrix: The matrix.
        steps: The number of Newton-Schulz steps.
        ranks: The number of ranks that iterate on it together.
    """
    short, long = matrix.wide_shape
    lengths = [len(part) for part in rounds(range(steps), ranks > 1 or uses_gram_form(short, long))]
    return sum(3 * short**2 * long / ranks + (4 * length - 3) * short**3 for length in lengths)


def plan_matrices(
    matrices: Sequence[Matrix], ranks: int, steps: int = 5, bucket_elements: int = BUCKET_ELEMENTS
) -> OrthogonalizationPlan:
    """Assign each matrix, most expensive first, to the rank with the least work so far.

    A matrix that some ranks hold whole, such as one head, goes to one of those.
    If it shortens the slowest rank's work, the most expensive few are shared by all ranks instead.

    Args:
        matrices: The matrices, in the same order on every rank. The plan refers to them by index.
        ranks: The size of the group over which they are sharded.
        steps: The number of Newton-Schulz steps.
        bucket_elements: The most matrix elements that one bucket gives a rank. A larger matrix goes alone.
    """
    costs = [flops(matrix, steps) for matrix in matrices]
    by_cost = sorted(range(len(matrices)), key=lambda i: (-costs[i], matrices[i].wide_shape, i))
    shareable = [i for i in by_cost if ranks > 1 and _long_side_is_evenly_sharded(matrices[i])]
    homes = [[r for r in range(ranks) if own.piece(r) == (own.rows, own.columns)] or range(ranks) for own in matrices]

    def assign(shared: list[int]) -> tuple[list[float], list[list[int]], list[int]]:
        reductions = len(rounds(range(steps), True)) * _FLOPS_PER_REDUCED_ELEMENT
        shared_load = sum(
            flops(matrices[i], steps, ranks) + reductions * matrices[i].wide_shape[0] ** 2 for i in shared
        )
        loads, queues = [shared_load] * ranks, [list[int]() for _ in range(ranks)]
        for index in (i for i in by_cost if i not in shared):
            owner = min(homes[index], key=loads.__getitem__)
            loads[owner] += costs[index]
            queues[owner].append(index)
        return loads, queues, shared

    candidates = (assign(shareable[:count]) for count in range(min(len(shareable), ranks, _MOST_SHARED) + 1))
    loads, queues, shared = min(candidates, key=lambda candidate: max(candidate[0]))
    # An owner's results come back once for each replica.
    replicas = max((_copies(matrix, ranks) for matrix in set(matrices)), default=1)
    buckets_by_rank = [split_by_size(queue, matrices, max(1, bucket_elements // replicas)) for queue in queues]
    buckets = [
        tuple(rank_buckets[i] if i < len(rank_buckets) else () for rank_buckets in buckets_by_rank)
        for i in range(max(map(len, buckets_by_rank)))
    ]
    return OrthogonalizationPlan(tuple(buckets), tuple(shared), tuple(loads))


def split_by_size(indices: Sequence[int], matrices: Sequence[Matrix], limit: int) -> list[tuple[int, ...]]:
    """Split `indices` into consecutive runs whose `matrices` have at most `limit` elements. A larger one goes alone."""
    parts: list[list[int]] = []
    filled = limit
    for index in indices:
        size = matrices[index].rows * matrices[index].columns
        if filled + size > limit:
            parts.append([])
            filled = 0
        parts[-1].append(index)
        filled += size
    return [tuple(part) for part in parts]


def _copies(matrix: Matrix, ranks: int) -> int:
    return sum(math.prod(matrix.piece(rank)) for rank in range(ranks)) // (matrix.rows * matrix.columns)


def _long_side_is_evenly_sharded(matrix: Matrix) -> bool:
    return matrix.split == (0 if matrix.tall else 1) and len(set(matrix.shares)) == 1
