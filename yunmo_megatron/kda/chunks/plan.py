"""Which tokens form each chunk, and which chunks each serial program takes."""

import functools
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from yunmo_megatron.sequence.documents import upload

CHUNK_TOKENS = 64
SHORTEST_PIECE = 24
"""In chunks. Shorter pieces would save less than the two further launches cost."""


class Plan(NamedTuple):
    """Tables of int32 on the device. A document starts a new chunk, and a long one may be cut into pieces."""

    chunks: Tensor
    """See `chunk_table`."""
    pieces: Tensor
    """`[pieces, 6]`, longest first: the first token, the number of tokens, the first chunk, the document, and the cuts
    before and after the piece, with -1 for an end of the document."""
    runs: Tensor
    """`[n, 2]`: the first and last cut of each document that has several."""
    cuts: int
    documents: int


@functools.lru_cache(maxsize=512)
def plan_chunks(bounds: tuple[int, ...], lanes: int, device: torch.device) -> Plan:
    """The plan for documents with these `bounds`, of which the device can scan `lanes` side by side.

    A document that is cut is scanned twice: first to learn the state at each cut, then for the results. So it is cut
    only if it holds at least three lanes' shares of the work.
    """
    chunks, counts = chunk_table(bounds, device), [-(-(high - low) // CHUNK_TOKENS) for low, high in pairwise(bounds)]
    share, pieces, runs, cuts = max(SHORTEST_PIECE, len(chunks) / max(1, lanes)), [], [], 0
    for document, (count, first) in enumerate(zip(counts, accumulate(counts, initial=0), strict=False)):
        parts = round(count / share) if count >= 3 * share else 1
        for part, (low, high) in enumerate(pairwise(count * edge // parts for edge in range(parts + 1))):
            start = bounds[document] + low * CHUNK_TOKENS
            tokens = min((high - low) * CHUNK_TOKENS, bounds[document + 1] - start)
            before, after = cuts + part - 1 if part else -1, cuts + part if part < parts - 1 else -1
            pieces.append((start, tokens, first + low, document, before, after))
        runs += [(cuts, cuts + parts - 2)] * (parts > 1)
        cuts += parts - 1
    pieces.sort(key=lambda piece: -piece[1])
    return Plan(chunks, _table(pieces, device), _table(runs, device), cuts, len(counts))


@functools.lru_cache(maxsize=512)
def chunk_table(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    """`[chunks, 4]`: each chunk's first token and length, and the tokens of its document before it and from it on."""
    edges = np.array(bounds)
    counts = -(-np.diff(edges) // CHUNK_TOKENS)
    owner = np.repeat(np.arange(len(counts)), counts)
    before = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * CHUNK_TOKENS
    start = edges[owner] + before
    onward = edges[owner + 1] - start
    return _table(np.stack([start, np.minimum(onward, CHUNK_TOKENS), before, onward], 1), device)


def _table(rows: ArrayLike, device: torch.device) -> Tensor:
    return upload(torch.from_numpy(np.array(rows, np.int32)), device)
