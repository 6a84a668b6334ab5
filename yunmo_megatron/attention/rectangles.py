"""Unmasked attention of any shape, on a kernel that must plan for each new shape, as cuDNN must.

Queries and keys are cut into lengths that are powers of two, so a run meets few shapes. What is left at the edges goes
to a kernel that needs no plan.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, product

import torch
from torch import Tensor

from yunmo_megatron.attention.block import (
    Attended,
    Block,
    Gradients,
    Kernel,
    add_gradients,
    merge_into,
    nothing_attended,
)

LEAST_TOKENS = 4096
"""On shorter sides a plan is not worth its time."""


@dataclass(frozen=True)
class Rectangles:
    """A `Kernel` for blocks without a mask."""

    planned: Kernel
    edges: Kernel
    least: int = LEAST_TOKENS

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
        (out, lse), rngs = nothing_attended(q, v), []
        for rows, columns, kernel in self._tiles(len(q), len(k)):
            part = kernel.forward(q[rows], k[columns], v[columns], block)
            merge_into(out[rows], lse[..., rows], part)
            rngs.append(part.rng)
        return Attended(out.to(q.dtype), lse, rngs)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        dq, dk, dv = (torch.zeros_like(x, dtype=saved.lse.dtype) for x in (q, k, v))
        for (rows, columns, kernel), rng in zip(self._tiles(len(q), len(k)), saved.rng, strict=True):
            parts = kernel.backward(dout[rows], q[rows], k[columns], v[columns], block, saved.of_block(rows, rng))
            add_gradients((dq[rows], dk[columns], dv[columns]), parts)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype)

    def _tiles(self, queries: int, keys: int) -> Iterator[tuple[slice, slice, Kernel]]:
        for rows, columns in product(self._powers(queries), self._powers(keys)):
            yield rows, columns, self.planned
        rows_done, columns_done = queries - queries % self.least, keys - keys % self.least
        if rows_done and columns_done < keys:
            yield slice(rows_done), slice(columns_done, keys), self.edges
        if rows_done < queries:
            yield slice(rows_done, queries), slice(keys), self.edges

    def _powers(self, tokens: int) -> list[slice]:
        units = tokens // self.least
        sizes = (self.least << bit for bit in range(units.bit_length()) if units >> bit & 1)
        return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]
