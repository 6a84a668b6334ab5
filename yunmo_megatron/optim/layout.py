"""The logical matrices inside a stored weight. Muon treats Q, K, V, gate and up each as a whole."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Literal

from torch import Tensor

from yunmo_megatron.optim.plan import Matrix


@dataclass(frozen=True)
class Part:
    """This rank's piece of `matrix`: the same `rows` in each of the stored weight's equal `blocks`."""

    matrix: Matrix
    rows: slice
    blocks: int = 1

    def of(self, stored: Tensor) -> Tensor:
        """A `[blocks, rows, columns]` view of the weight, or of anything shaped like it."""
        return stored.view(self.blocks, -1, stored.shape[-1])[:, self.rows]


def weight_parts(
    shape: Sequence[int],
    *,
    split: Literal[0, 1] | None = None,
    rank: int = 0,
    ranks: int = 1,
    sections: Sequence[int] | None = None,
) -> list[Part]:
    """The parts of a 2-D weight, of which this rank stores `shape`.

    Args:
        split: The dimension that is divided evenly among the ranks.
        sections: The rows are a repeating pattern of stretches this long, one for each logical matrix.
    """
    rows, columns = shape
    sections = sections or [rows]
    period, stretches = sum(sections), list(pairwise([0, *accumulate(sections)]))
    if ranks == 1:
        split = None
    if rows % period == 0:
        blocks, parts = rows // period, []
        for start, stop in stretches:
            own = [blocks * (stop - start), columns]
            shares = () if split is None else (own[split],) * ranks
            if split is not None:
                own[split] *= ranks
            parts.append(Part(Matrix(own[0], own[1], split, shares), slice(start, stop), blocks))
        return parts
    if split != 0 or period % rows:
        raise ValueError(f"{rows} rows are neither whole repeats of {list(sections)} nor an even part of one")

    def held(peer: int, start: int, stop: int) -> slice:  # several ranks share each repeat of the pattern
        offset = peer * rows % period
        return slice(min(rows, max(0, start - offset)), min(rows, max(0, stop - offset)))

    parts = []
    for stretch in stretches:
        shares = tuple(held(peer, *stretch).stop - held(peer, *stretch).start for peer in range(ranks))
        parts.append(Part(Matrix(sum(shares), columns, 0, shares), held(rank, *stretch)))
    return parts
