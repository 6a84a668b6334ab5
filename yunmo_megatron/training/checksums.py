"""Checksums of tensors on their own device, and comparing them among ranks."""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from yunmo_megatron.registry.agreement import ranks_in_words

_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_COLUMNS = 256


def tensor_checksums(tensors: Sequence[Tensor], device: torch.device | str) -> Tensor:
    """int64 `[tensors]`, each below 2^62. Any single flipped bit changes its tensor's.

    The bits are summed as integers, which wrap round, so the result does not depend on the order of the additions.
    """
    columns = torch.zeros(len(tensors), _COLUMNS, dtype=torch.int64, device=device)
    for row, tensor in zip(columns, tensors, strict=True):
        bits = tensor.detach().reshape(-1).view(_INTEGERS[min(4, tensor.element_size())])
        width = math.gcd(len(bits), _COLUMNS)
        row[:width] = bits.view(-1, width).sum(0, dtype=bits.dtype)
    # With a factor for each column, opposite errors in two of them do not cancel.
    factors = torch.randint(1 << 20, (_COLUMNS,), generator=torch.Generator().manual_seed(0)) * 2 + 1
    return (columns * factors.to(device)).sum(1).remainder(1 << 62)


def differ(bounds: Tensor, groups: Iterable[dist.ProcessGroup]) -> Tensor:
    """Which checksums are not the same on all ranks that the `groups` link.

    Args:
        bounds: int64 `[2, checksums]`: this rank's checksums, and their negatives. It is overwritten.
    """
    for group in groups:
        dist.all_reduce(bounds, dist.ReduceOp.MAX, group)
    return bounds.sum(0) > 0


def any_rank(found: Tensor) -> bool:
    """Whether this one-element tensor is true on any rank of the job."""
    count = found.int().reshape(1)
    dist.all_reduce(count, dist.ReduceOp.MAX)
    return bool(count)


def odd_ones_out(checksums: Iterable[tuple[int, int]]) -> str | None:
    """Words for the ranks that differ, from pairs of a rank and its checksum; None if all agree."""
    sides: dict[int, list[int]] = defaultdict(list)
    for rank, value in checksums:
        sides[value].append(rank)
    most, *others = sorted(sides.values(), key=len, reverse=True)
    odd = sorted({rank for side in others for rank in side})
    return f"{ranks_in_words(odd)} against {ranks_in_words(sorted(set(most)))}" if odd else None
