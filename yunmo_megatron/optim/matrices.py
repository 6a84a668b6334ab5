"""Describing the logical matrices in a stored weight, and finding each rank's piece of them under any sharding."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.optim.plan import Matrix, Tile

Indices = tuple[range, ...]
"""The indices that a rank holds along one dimension of a weight, as runs, in the order in which it stores them."""


class Section(NamedTuple):
    """A run of a weight's outputs that belongs to one logical matrix."""

    name: str
    """QK-Clip looks for "query" and "key". Any other name is only printed."""
    size: int
    """The number of outputs in the run."""
    head_size: int = 0
    """The outputs of one head, if the run consists of heads. `per_head` and QK-Clip need it."""


class Matrices:
    """The logical matrices in a weight `[outputs, inputs]`, or in each entry of a stack `[experts, outputs, inputs]`.

    Args:
        *sections: The runs of outputs that the matrices take in turn. The pattern repeats until the outputs end, and
            each section is one matrix through all repeats. So `Section("gate", 1), Section("up", 1)` are two
            interleaved matrices. With no sections, the weight is a single matrix.
        transposed: Whether the weight is stored `[inputs, outputs]`, as GPT-2's are.
    """

    def __init__(self, *sections: Section, transposed: bool = False) -> None:
        self.sections, self.transposed = sections, transposed

    def outputs(self, shape: Sequence[int]) -> int:
        """The number of outputs of a weight of this `shape`."""
        return shape[-1 if self.transposed else -2]

    def check(self, shape: Sequence[int]) -> None:
        """Raise `ValueError` unless a weight of this `shape` can hold these matrices."""
        if len(shape) not in (2, 3):
            raise ValueError(f"a weight of shape {tuple(shape)} is neither a matrix nor a stack of matrices")
        valid = all(own.size > 0 and own.size % (own.head_size or 1) == 0 for own in self.sections)
        if not valid or self.outputs(shape) % (sum(own.size for own in self.sections) or 1):
            raise ValueError(f"the sections {list(self.sections)} do not tile {self.outputs(shape)} outputs")

    def rows_of(self, outputs: int) -> list[Tensor]:
        """For each section, the indices of its outputs through all repeats."""
        return _rows_of(self.sections, outputs)


@dataclass(frozen=True, eq=False)
class Piece:
    """Where this rank's piece of one logical matrix lies in its shard of a weight. It can stand for a `Part`."""

    matrix: Matrix
    rows: Tensor
    """The piece's outputs, as indices into the shard."""
    transposed: bool
    entry: int | None
    """The index into the shard of a stack."""

    def of(self, stored: Tensor) -> Tensor:
        """This piece of `stored` as `[blocks, rows, columns]`: a view where strides allow one, else a copy."""
        whole = self._outputs_first(stored)
        if self._strides is None:
            return whole[self.rows.to(stored.device)][None]
        start, blocks, length, step = self._strides
        if length == 1:
            return whole[start::step][None, :blocks]
        return whole[start:].unfold(0, length, step)[:blocks].mT if length else whole[None, :0]

    def runs(self, shape: Sequence[int]) -> tuple[int, int, int] | None:
        """As `Part.runs`, counting rows through a whole stack. None if the piece is not regular runs of stored rows."""
        if self.transposed or self._strides is None:
            return None
        start, _, length, step = self._strides
        return start + (self.entry or 0) * shape[-2], length, step

    def put(self, stored: Tensor, piece: Tensor) -> None:
        """Make changes to `piece`, which `of(stored)` returned, reach `stored`."""
        if self._strides is None:
            self._outputs_first(stored)[self.rows.to(stored.device)] = piece[0]

    def _outputs_first(self, stored: Tensor) -> Tensor:
        whole = stored if self.entry is None else stored[self.entry]
        return whole.mT if self.transposed else whole

    @functools.cached_property
    def _strides(self) -> tuple[int, int, int, int] | None:
        """`(start, blocks, length, step)`, if the rows are equal runs at equal distances."""
        if len(self.rows) == 0:
            return 0, 1, 0, 1
        start, gaps = int(self.rows[0]), (self.rows.diff() != 1).nonzero()
        if len(gaps) == 0:
            return start, 1, len(self.rows), len(self.rows)
        length = int(gaps[0]) + 1
        blocks, step = len(self.rows) // length, int(self.rows[length]) - start
        regular = (start + torch.arange(blocks)[:, None] * step + torch.arange(length)).flatten()
        return (start, blocks, length, step) if torch.equal(regular, self.rows) else None


def pieces(
    matrices: Matrices,
    shape: Sequence[int],
    shards: Sequence[tuple[Indices, Indices]] | None = None,
    rank: int = 0,
    *,
    per_head: bool = False,
) -> list[Piece]:
    """One `Piece` for each logical matrix, in the same order on every rank.

    Args:
        matrices: What the weight holds.
        shape: The whole weight's shape. For a stack, the first size is the number of entries that these ranks hold.
        shards: For each rank of a group, the indices that it holds of the last two dimensions. Shards may be uneven,
            empty or replicated. None means that one rank holds everything.
        rank: This rank's index in `shards`.
        per_head: Make each head of a section a matrix of its own.
    """
    matrices.check(shape)
    order = -1 if matrices.transposed else 1
    held = tuple(shard[::order] for shard in shards or [((range(shape[-2]),), (range(shape[-1]),))])
    found = _find(matrices.sections, matrices.outputs(shape), held, rank, per_head)
    entries = range(shape[0]) if len(shape) == 3 else [None]
    return [Piece(matrix, rows, matrices.transposed, entry) for entry in entries for matrix, rows in found]


def as_tensor(indices: Indices) -> Tensor:
    return torch.cat([torch.arange(run.start, run.stop, device="cpu") for run in indices or [range(0)]])


def _rows_of(sections: Sequence[Section], outputs: int) -> list[Tensor]:
    sizes = [section.size for section in sections] or [outputs]
    return [rows.flatten() for rows in torch.arange(outputs, device="cpu").view(-1, sum(sizes)).split(sizes, 1)]


@functools.lru_cache(maxsize=256)
def _find(
    sections: tuple[Section, ...], outputs: int, shards: tuple[tuple[Indices, ...], ...], rank: int, per_head: bool
) -> list[tuple[Matrix, Tensor]]:
    """Each logical matrix, and its rows in the shard of `rank`. A shard is `(outputs, inputs)`."""
    head_sizes = [section.head_size * per_head for section in sections] or [0]
    by_section = zip(_rows_of(sections, outputs), head_sizes, strict=True)
    members = [head for rows, head_size in by_section for head in rows.split(head_size or len(rows))]
    labels = torch.empty(outputs, dtype=torch.long, device="cpu")
    for label, rows in enumerate(members):
        labels[rows] = label
    held = {rows: labels[as_tensor(rows)] for rows in dict.fromkeys(rows for rows, _ in shards)}
    counts = {rows: own.bincount(minlength=len(members)).tolist() for rows, own in held.items()}
    columns = _side_by_side({inputs: sum(map(len, inputs)) for _, inputs in shards})
    found = []
    for label in range(len(members)):
        # Permuting a matrix's rows or columns permutes its result alike, so shards can lie in any fixed order.
        heights = _side_by_side({rows: count[label] for rows, count in counts.items()})
        tiles = tuple(Tile(heights[rows], columns[inputs]) for rows, inputs in shards)
        found.append((Matrix.of_tiles(tiles), (held[shards[rank][0]] == label).nonzero().flatten()))
    return found


def _side_by_side(sizes: dict[Indices, int]) -> dict[Indices, range]:
    ends = accumulate(sizes.values())
    return {key: range(end - size, end) for (key, size), end in zip(sizes.items(), ends, strict=True)}
