"""Which rank orthogonalizes which matrix, and in which bucket. Pure, and the same on every rank."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from yunmo_megatron.optim.iteration import rounds, uses_gram_form

BUCKET_ELEMENTS = 1 << 27
_FLOPS_PER_REDUCED_ELEMENT = 8000
"""What an H100 computes while NVLink all-reduces one 16-bit number, roughly."""


@dataclass(frozen=True)
class Matrix:
    """A logical matrix, and how a group's ranks hold it."""

    rows: int
    columns: int
    split: Literal[0, 1] | None = None
    """The dimension along which it is divided; None if every rank holds all of it."""
    shares: tuple[int, ...] = ()
    """How much of that dimension each rank holds."""

    @property
    def wide_shape(self) -> tuple[int, int]:
        return min(self.rows, self.columns), max(self.rows, self.columns)

    @property
    def tall(self) -> bool:
        """Whether the iteration works on its transpose. A square one is turned so that its columns are split."""
        return self.rows > self.columns or (self.rows == self.columns and self.split == 0)

    def piece(self, rank: int) -> tuple[int, int]:
        """The shape of what `rank` holds."""
        return (
            self.shares[rank] if self.split == 0 else self.rows,
            self.shares[rank] if self.split == 1 else self.columns,
        )


@dataclass(frozen=True)
class Plan:
    buckets: tuple[tuple[tuple[int, ...], ...], ...]
    """For each bucket and each rank, the indices of the matrices that the rank owns."""
    shared: tuple[int, ...]
    """Matrices that stay where they are, while all ranks iterate on them together."""
    loads: tuple[float, ...]
    """Each rank's work, in floating-point operations."""


def flops(matrix: Matrix, steps: int = 5, ranks: int = 1) -> float:
    """One rank's work on a matrix, alone or shared among `ranks`. A symmetric product counts as half."""
    short, long = matrix.wide_shape
    lengths = [len(part) for part in rounds(range(steps), ranks > 1 or uses_gram_form(short, long))]
    return sum(3 * short**2 * long / ranks + (4 * length - 3) * short**3 for length in lengths)


def plan_matrices(
    matrices: Sequence[Matrix], ranks: int, steps: int = 5, bucket_elements: int = BUCKET_ELEMENTS
) -> Plan:
    """Dearest first, each matrix goes to the least loaded rank.

    The dearest few are shared instead, if that finishes sooner. A bucket gives each rank at most
    `bucket_elements` to work on, or one matrix if that is larger.
    """
    costs = [flops(matrix, steps) for matrix in matrices]
    by_cost = sorted(range(len(matrices)), key=lambda i: (-costs[i], matrices[i].wide_shape, i))
    shareable = [i for i in by_cost if ranks > 1 and _splits_evenly_along_its_length(matrices[i])]

    def assign(shared: list[int]) -> tuple[list[float], list[list[int]], list[int]]:
        reductions = len(rounds(range(steps), True)) * _FLOPS_PER_REDUCED_ELEMENT
        common = sum(flops(matrices[i], steps, ranks) + reductions * matrices[i].wide_shape[0] ** 2 for i in shared)
        loads, queues = [common] * ranks, [list[int]() for _ in range(ranks)]
        for index in (i for i in by_cost if i not in shared):
            owner = loads.index(min(loads))
            loads[owner] += costs[index]
            queues[owner].append(index)
        return loads, queues, shared

    candidates = (assign(shareable[:count]) for count in range(min(len(shareable), ranks) + 1))
    loads, queues, shared = min(candidates, key=lambda candidate: max(candidate[0]))
    parts = [split_by_size(queue, matrices, bucket_elements) for queue in queues]
    buckets = [tuple(own[i] if i < len(own) else () for own in parts) for i in range(max(map(len, parts)))]
    return Plan(tuple(buckets), tuple(shared), tuple(loads))


def split_by_size(indices: Sequence[int], matrices: Sequence[Matrix], limit: int) -> list[tuple[int, ...]]:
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


def _splits_evenly_along_its_length(matrix: Matrix) -> bool:
    return matrix.split == (0 if matrix.tall else 1) and len(set(matrix.shares)) == 1
