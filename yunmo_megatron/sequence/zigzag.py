"""Megatron's zigzag layout for context parallelism.

The sequence is split into `2 * ranks` equal chunks, and rank r holds chunks r and `2 * ranks - 1 - r`. Under a causal
mask an early chunk is cheap and a late one is expensive, so this pairing gives every rank the same amount of work.
"""

import functools
from itertools import pairwise

import torch
from torch import Tensor

from yunmo_megatron.sequence.documents import Documents, upload

Order = tuple[Tensor, Tensor]
"""Two int64 permutations `[total]`, each the inverse of the other.

With all ranks' shards concatenated, `shards == sequence[order[0]]` and `sequence == shards[order[1]]`.
"""


def zigzag_chunks(total: int, rank: int, ranks: int) -> tuple[range, range]:
    """The token ranges of the two chunks that `rank`, one of `ranks`, holds of a sequence of `total` tokens."""
    if total % (2 * ranks):
        raise ValueError(f"{total} tokens do not split into {2 * ranks} equal chunks, two for each rank")
    size, mirror = total // (2 * ranks), 2 * ranks - 1 - rank
    return range(rank * size, (rank + 1) * size), range(mirror * size, (mirror + 1) * size)


def zigzag_shard(tensor: Tensor, rank: int, ranks: int, dim: int = 0) -> Tensor:
    """The shard of a whole sequence that one context-parallel rank holds: its two chunks, concatenated.

    Args:
        tensor: The whole sequence. With several ranks, its length must be a multiple of `2 * ranks`.
        rank: The rank's index in the context-parallel group.
        ranks: The size of that group.
        dim: The dimension of `tensor` that counts tokens.
    """
    if ranks == 1:
        return tensor
    chunks = zigzag_chunks(tensor.shape[dim], rank, ranks)
    return torch.cat([tensor.narrow(dim, chunk.start, len(chunk)) for chunk in chunks], dim)


def zigzag_order(total: int, ranks: int, device: torch.device, documents: Documents | None = None) -> Order:
    """The permutations between sequence order and the order of the ranks' concatenated shards.

    Args:
        total: Tokens in the whole sequence.
        ranks: The size of the context-parallel group.
        device: Where the permutations are placed.
        documents: If its `zigzag` is "document", each document is split into chunks by itself.
    """
    if documents is None or documents.zigzag == "sample":
        return _sample_order(total, ranks, device)
    return documents.cached(("order", ranks, device), lambda: _order(documents.bounds, ranks, device))


@functools.lru_cache(maxsize=8)
def _sample_order(total: int, ranks: int, device: torch.device) -> Order:
    return _order((0, total), ranks, device)


def _order(bounds: tuple[int, ...], ranks: int, device: torch.device) -> Order:
    positions = torch.cat(
        [
            torch.arange(start + chunk.start, start + chunk.stop)
            for rank in range(ranks)
            for start, stop in pairwise(bounds)
            for chunk in zigzag_chunks(stop - start, rank, ranks)
        ]
    )
    return upload(positions, device), upload(positions.argsort(), device)
