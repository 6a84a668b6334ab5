"""FP8's number formats, and a matrix that is stored in one of them."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

import torch
from torch import Tensor

BLOCK = 128
"""The length of a block that shares a scale. Both sides of every operand are padded with zeros to a multiple of it."""
LOWEST_EXPONENT = -120
"""That of the scale of zeros. Both 2^e and 2^-e stay normal fp32 numbers."""

Granularity = Literal["tensor", "vector", "square"]
"""What shares a scale: the whole matrix, `BLOCK` neighbours in a row, or `BLOCK` x `BLOCK` entries."""


@dataclass(frozen=True)
class Format:
    dtype: torch.dtype
    top: int
    """The largest number is 1.75 * 2^top."""
    step: int
    """The exponent of a whole tensor's scale is a multiple of this power of two. A larger step leaves more of the
    format's range unused, and makes the scale easier to guess."""


E4M3 = Format(torch.float8_e4m3fn, top=8, step=2)
E5M2 = Format(torch.float8_e5m2, top=15, step=8)


class Operand(NamedTuple):
    """`data * scales`, as one side of a matrix product that sums along the rows' length."""

    data: Tensor
    """`[rows, depth]`, contiguous."""
    scales: Tensor
    """In fp32, shaped as `scales_shape` says. A scale is NaN if any of its entries was not finite."""
    granularity: Granularity

    def band(self, start: int, stop: int) -> "Operand":
        """These rows of a weight, between multiples of `BLOCK`."""
        scales = self.scales if self.granularity == "tensor" else self.scales[start // BLOCK : stop // BLOCK]
        return Operand(self.data[start:stop], scales, self.granularity)


class Quantized(NamedTuple):
    """A matrix and its transpose, each if it was asked for. Tensor cores take FP8 in one orientation only."""

    plain: Operand | None
    transposed: Operand | None


def padded(size: int) -> int:
    return max(1, -(-size // BLOCK)) * BLOCK


def scales_shape(rows: int, depth: int, granularity: Granularity) -> tuple[int, ...]:
    """The layouts that cuBLAS reads. It wants each row of squares to start on a 16-byte boundary."""
    if granularity == "vector":
        return depth // BLOCK, rows
    return (1,) if granularity == "tensor" else (rows // BLOCK, -(-depth // (4 * BLOCK)) * 4)
