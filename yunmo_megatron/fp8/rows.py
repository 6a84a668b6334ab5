"""Where a matrix's rows lie once each group of them, such as an expert's tokens, is padded to whole blocks."""

import functools
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.fp8.operands import BLOCK, padded
from yunmo_megatron.sequence.documents import upload


@dataclass(frozen=True)
class Rows:
    count: int
    """The real rows, and any unused ones that follow the last group."""
    padded: int
    groups: int = 1
    blocks: Tensor | None = None
    """int32 `[padded / BLOCK, 3]`: each block's first real row, the end of its group's, and the group.
    None if all padding comes after the last row."""
    edges: Tensor | None = None
    """int32 `[groups + 1]`: each group's first block, and the end of the last."""

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def equal(groups: int, each: int, device: torch.device) -> "Rows":
        """Groups of `each` rows: the parts of a fused weight, or the tokens of sequence-parallel ranks."""
        if groups == 1 or each == padded(each):
            return Rows(groups * each, groups * padded(each), groups)
        return Rows.counted(torch.full((groups,), each), groups * each, device)

    @staticmethod
    def counted(counts: Tensor, total: int, device: torch.device) -> "Rows":
        """Groups of `counts` rows, `total` in all at most. If `counts` is on a GPU, the host does not wait for it."""
        lengths = (counts + (BLOCK - 1)) // BLOCK
        size = total // BLOCK + len(counts) if counts.is_cuda else max(1, int(lengths.sum()))
        edges, ends = F.pad(lengths.cumsum(0), (1, 0)), counts.cumsum(0)
        block = torch.arange(size, device=counts.device)
        group = torch.searchsorted(edges[1:], block, right=True).clamp_(max=len(counts) - 1)
        first = (ends - counts - BLOCK * edges[:-1])[group] + BLOCK * block
        tables = torch.stack([first, ends[group], group], dim=1).int(), edges.int()
        blocks, edges = (table if table.device == device else upload(table, device) for table in tables)
        return Rows(total, size * BLOCK, len(counts), blocks, edges)

    def is_real(self, device: torch.device) -> Tensor:
        """For each padded row, whether it is a real one. Those keep their order."""
        if self.blocks is None:
            return torch.arange(self.padded, device=device) < self.count
        return (self.blocks[:, :1] + torch.arange(BLOCK, device=device) < self.blocks[:, 1:2]).flatten()

    def trim(self, matrix: Tensor, width: int) -> Tensor:
        """The real rows and first `width` columns of a padded matrix, contiguous. The groups must be `equal`."""
        if matrix.shape == (self.count, width):
            return matrix
        by_group = matrix.unflatten(0, (self.groups, -1))[:, : self.count // self.groups, :width]
        return by_group.contiguous().flatten(0, 1)
