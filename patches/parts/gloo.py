"""Collectives that Megatron uses, in forms that NCCL has and gloo lacks."""

from __future__ import annotations

from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup, Work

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


@changes.rewrite(
    "megatron.core.distributed.param_gather:all_gather_v",
    "torch.distributed.all_gather(slots, slots[rank], group=group, async_op=async_op)",
    becomes="gather_uneven_weights(slots, group, async_op)",
)
def gather_uneven_weights(settings: Settings, slots: list[Tensor], group: ProcessGroup, async_op: bool) -> Work | None:
    """Ranks that own whole matrices own different numbers of entries. NCCL too has each owner broadcast its own."""
    import torch.distributed as dist

    for owner, slot in enumerate(slots):
        work = dist.broadcast(slot, group=group, group_src=owner, async_op=True)
        work.wait()
    return work if async_op else None
