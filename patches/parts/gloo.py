"""Collectives that Megatron uses, in forms that NCCL has and gloo lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

changes = Changes()


@changes.rewrite(
    "megatron.core.tensor_parallel.mappings:_gather_along_first_dim",
    "torch.distributed.all_gather(output_tensor_list, input_, group=group)",
    becomes="gather_uneven_rows(output, input_, output_split_sizes, group)",
)
def gather_uneven_rows(
    settings: Settings, output: Tensor, rows: Tensor, counts: list[int], group: ProcessGroup
) -> None:
    """Ranks that split an expert hold different numbers of tokens for it, and gloo gathers only equal parts."""
    import torch
    import torch.distributed as dist

    ranks = group.size()
    dist.all_to_all_single(output, torch.cat([rows] * ranks), list(counts), [len(rows)] * ranks, group)
