"""The operands of a grouped product: which rows form each tile, and where each group's matrix lies."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from yunmo_megatron.sequence.documents import upload

_TILE = tl.constexpr(128)


class Groups(NamedTuple):
    """Consecutive groups of rows, in tiles of 128. All is int32 and on the device; the host never waits for it."""

    edges: Tensor
    """`[groups + 1]`: each group's first row, and the end of the last."""
    tiles: Tensor
    """`[at most, 3]`: each tile's first row, the end of its group, and the group."""
    used: Tensor
    """`[1]`: how many of those tiles exist."""

    @staticmethod
    def within(ends: Tensor, rows: range) -> "Groups":
        """What lies within `rows` of the groups that end at `ends`, `[groups]`. Rows are counted from its start."""
        groups, new = len(ends), functools.partial(torch.empty, dtype=torch.int32, device=ends.device)
        result = Groups(new(groups + 1), new(len(rows) // _TILE.value + groups, 3), new(1))
        _list_tiles[(groups,)](ends, *result, rows.start, rows.stop, GROUPS=1 << (groups - 1).bit_length())
        return result


class Matrices(NamedTuple):
    """Equally shaped matrices that the copy engine reads where they lie, as slots of one tensor that spans them all."""

    lowest: Tensor
    pitch: int
    """The elements from one slot to the next. Slots overlap unless the matrices are evenly spaced."""
    slots: Tensor
    """int32 `[groups]`: the slot at which each matrix starts."""
    span: int

    @staticmethod
    def of(matrices: Sequence[Tensor]) -> "Matrices":
        """The matrices must be contiguous, and start on 16-byte boundaries."""
        first = matrices[0]
        if not all(matrix.is_contiguous() and matrix.shape == first.shape for matrix in matrices):
            raise ValueError("the experts' weights must be contiguous, and of one shape")
        lowest, pitch, slots, span = _slots(tuple(matrix.data_ptr() for matrix in matrices), first.device)
        return Matrices(matrices[lowest], pitch // first.element_size(), slots, span)

    @property
    def shape(self) -> torch.Size:
        return self.lowest.shape

    def tiles(self, block: list[int]) -> TensorDescriptor:
        """A descriptor `[slot, part, row, column]`, where each matrix is cut into `block[1]` parts along its rows."""
        height, width = self.shape[0] // block[1], self.shape[1]
        layout = gl.NVMMASharedLayout(128, 8 * self.lowest.element_size(), rank=4)
        shape, strides = [self.span, block[1], height, width], [self.pitch, height * width, width, 1]
        return TensorDescriptor(self.lowest, shape, strides, block, layout)


@functools.lru_cache(maxsize=4096)
def _slots(addresses: tuple[int, ...], device: torch.device) -> tuple[int, int, Tensor, int]:
    base = min(addresses)
    pitch = math.gcd(*(address - base for address in addresses)) or 16
    slots = [(address - base) // pitch for address in addresses]
    if base % 16 or pitch % 16 or pitch >= 1 << 40 or max(slots) >= (1 << 31) - 1:
        raise ValueError(
            "the experts' weights are not aligned to 16 bytes, or lie too far apart to be read as one tensor; "
            "set fused-ops.experts_in_products=false"
        )
    return addresses.index(base), pitch, upload(torch.tensor(slots, dtype=torch.int32), device), max(slots) + 1


@triton.jit(do_not_specialize=["start", "stop"])
def _list_tiles(
    ends: tl.tensor, edges: tl.tensor, tiles: tl.tensor, count: tl.tensor, start: tl.tensor, stop: tl.tensor,
    GROUPS: tl.constexpr,
) -> None:  # fmt: skip
    """One program for each group."""
    group, every = tl.program_id(0), tl.arange(0, GROUPS)
    highs = tl.minimum(tl.maximum(tl.load(ends + every, every <= group, 0), start), stop) - start
    lows = tl.minimum(tl.maximum(tl.load(ends + every - 1, (every > 0) & (every <= group), 0), start), stop) - start
    through, low, high = tl.sum(tl.cdiv(highs - lows, _TILE)), tl.max(lows), tl.max(highs)
    own = tl.cdiv(high - low, _TILE)
    tl.store(edges + group, low)
    if group == tl.num_programs(0) - 1:
        tl.store(edges + group + 1, high)
        tl.store(count, through)
    for first in range(0, own, 128):
        index = first + tl.arange(0, 128)
        entry = tiles + 3 * (through - own + index)
        tl.store(entry, low + index * _TILE, index < own)
        tl.store(entry + 1, high, index < own)
        tl.store(entry + 2, group, index < own)
