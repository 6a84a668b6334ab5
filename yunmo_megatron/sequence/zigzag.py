"""Megatron's context-parallel layout: of 2 x ranks equal chunks, rank r holds r and its mirror image.

Under a causal mask an early chunk is cheap and a late one dear, so every rank gets the same work.
"""

import functools
from itertools import pairwise

import torch
from torch import Tensor

from yunmo_megatron.sequence.documents import Documents, upload

Order = tuple[Tensor, Tensor]
"""Where each token of the shards, laid end to end, stands in the sequence; and the inverse of that."""


def zigzag_chunks(total: int, rank: int, ranks: int) -> tuple[range, range]:
    """The two stretches of a sequence that `rank` holds."""
    if total % (2 * ranks):
        raise ValueError(f"{total} tokens do not split into {2 * ranks} equal chunks, two for each rank")
    size, mirror = total // (2 * ranks), 2 * ranks - 1 - rank
    return range(rank * size, (rank + 1) * size), range(mirror * size, (mirror + 1) * size)


def zigzag_shard(tensor: Tensor, rank: int, ranks: int, dim: int = 0) -> Tensor:
    if ranks == 1:
        return tensor
    chunks = zigzag_chunks(tensor.shape[dim], rank, ranks)
    return torch.cat([tensor.narrow(dim, chunk.start, len(chunk)) for chunk in chunks], dim)


def zigzag_order(total: int, ranks: int, device: torch.device, documents: Documents | None = None) -> Order:
    if documents is None or documents.zigzag == "sample":
        return _sample_order(total, ranks, device)
    return documents.cached(("order", ranks, device), lambda: _order(documents.bounds, ranks, device))


@functools.lru_cache(maxsize=8)
def _sample_order(total: int, ranks: int, device: torch.device) -> Order:
    return _order((0, total), ranks, device)


def _order(bounds: tuple[int, ...], ranks: int, device: torch.device) -> Order:
    places = torch.cat(
        [
            torch.arange(start + chunk.start, start + chunk.stop)
            for rank in range(ranks)
            for start, stop in pairwise(bounds)
            for chunk in zigzag_chunks(stop - start, rank, ranks)
        ]
    )
    return upload(places, device), upload(places.argsort(), device)
