"""The ranks of a tensor-parallel group as a grid, and which tokens each of them holds."""

from __future__ import annotations

from dataclasses import dataclass

import torch
import torch.distributed as dist
from torch import Tensor

from yunmo_megatron.sequence import zigzag_shard


@dataclass(frozen=True, kw_only=True)
class Grid:
    """This rank's process groups.

    Args:
        group: All `x * y` ranks.
        x_group: The `x` neighbouring ranks of `group` that this one is among.
        y_group: The `y` ranks at a stride of `x`.
        chunks: The most pieces into which a linear layer cuts its tokens, to overlap communication with products.
    """

    group: dist.ProcessGroup
    x_group: dist.ProcessGroup
    y_group: dist.ProcessGroup
    chunks: int = 2

    @classmethod
    def of_world(cls, x: int, y: int, chunks: int = 2) -> Grid:
        """A grid of each `x * y` consecutive ranks of the job. Every rank must call it."""
        ranks = torch.arange(dist.get_world_size()).view(-1, y, x)
        whole, along_x, along_y = (
            dist.new_subgroups_by_enumeration(members.tolist())[0]
            for members in (ranks.flatten(1), ranks.flatten(0, 1), ranks.mT.flatten(0, 1))
        )
        return cls(group=whole, x_group=along_x, y_group=along_y, chunks=chunks)

    @property
    def x(self) -> int:
        return self.x_group.size()

    @property
    def y(self) -> int:
        return self.y_group.size()

    def chunks_of(self, tokens: int) -> int:
        """The pieces into which a sequence of so many tokens is cut. Each must divide among all ranks."""
        ranks = self.x * self.y
        if tokens % ranks:
            raise ValueError(f"a sequence of {tokens} tokens does not divide among {self.x} x {self.y} ranks")
        most = self.chunks if ranks > 1 else 1
        return max(count for count in range(1, most + 1) if tokens // ranks % count == 0)

    def outer_tokens(self, tokens: int) -> Tensor:
        """Which tokens of a sequence of so many this rank holds in the outer layout."""
        return outer_positions(tokens, self.x, self.y, self.chunks_of(tokens))[self.x_group.rank()]


def inner_positions(tokens: int, y: int) -> Tensor:
    """`[y, tokens / y]`: the tokens that each place along Y holds in the inner layout."""
    return torch.stack([zigzag_shard(torch.arange(tokens), place, y) for place in range(y)])


def outer_positions(tokens: int, x: int, y: int, chunks: int) -> Tensor:
    """`[x, tokens / x]`: the tokens that each place along X holds in the outer layout.

    Nothing in that layout depends on the order of tokens. So it has the one from which an all-gather over X and a
    reduce-scatter over Y, chunk by chunk, lead to the inner layout without a copy.
    """
    by_chunk = inner_positions(tokens, y).view(y, chunks, -1).transpose(0, 1)
    return by_chunk.reshape(chunks, x, -1).transpose(0, 1).flatten(1)
