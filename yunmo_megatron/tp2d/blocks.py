"""Which part of a weight a rank of the grid holds."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Literal

from torch import Tensor

Axis = Literal["x", "y"]
_AXES: tuple[Axis, Axis] = "x", "y"


@dataclass(frozen=True, kw_only=True)
class Block:
    """One rank's block of a weight. Along an axis that splits neither dimension, the ranks hold copies.

    Args:
        rows: The axis over which the first dimension is split evenly, if any.
        columns: The same for the second dimension.
        x: The size of the grid along X.
        y: Its size along Y.
        rank: The rank in the grid, `j * x + i`.
    """

    rows: Axis | None = None
    columns: Axis | None = None
    x: int
    y: int
    rank: int

    def share(self, axis: Axis | None) -> tuple[int, int]:
        """The rank's place along `axis`, and the size of that axis."""
        return {"x": (self.rank % self.x, self.x), "y": (self.rank // self.x, self.y), None: (0, 1)}[axis]

    @property
    def cells(self) -> list[tuple[int, int]]:
        """For each rank of the grid, the place of its block down the rows and across the columns."""
        others = (replace(self, rank=rank) for rank in range(self.x * self.y))
        return [(other.share(self.rows)[0], other.share(self.columns)[0]) for other in others]

    @property
    def copied_along(self) -> tuple[Axis, ...]:
        """The axes along which ranks hold copies. Each copy gets a part of the gradient, and those are to be summed."""
        return tuple(axis for axis in _AXES if axis not in (self.rows, self.columns))

    @property
    def copy_index(self) -> int:
        """A number that differs between the ranks that hold this block, and is 0 on one of them."""
        return sum(self.share(axis)[0] * (self.x if axis == "y" else 1) for axis in self.copied_along)

    def of(self, whole: Tensor, sections: int = 1) -> Tensor:
        """This block of the `whole` weight.

        Args:
            whole: A matrix, or a vector.
            sections: The equal runs of rows, such as gate and up, that are each split by themselves.
        """
        (row, rows), (column, columns) = self.share(self.rows), self.share(self.columns)
        block = whole.unflatten(0, (sections, rows, -1))[:, row].flatten(0, 1)
        return block.chunk(columns, dim=1)[column] if self.columns else block
