"""Packed documents on the GPU: long ones on cuDNN, one by one, and each run of short ones on FlashAttention.

cuDNN plans anew for every length, which takes far longer than the kernel. So a long document is stretched to
one of a few standard lengths with whatever follows it: under a causal mask its own rows cannot tell.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.attention import cudnn, flash
from yunmo_megatron.attention.block import Attended, Block, Gradients, Kernel
from yunmo_megatron.sequence import Documents

LONG_DOCUMENT_TOKENS = 4096
_NO_WEIGHT = 1e9
"""A log-sum-exp under which a row's attention weights are all zero."""


@dataclass(frozen=True)
class Run:
    start: int
    stop: int
    stretched: int | None
    """The standard length of a long document; None for a run of short ones."""


def standard_length(tokens: int) -> int:
    """Round up to three significant bits: four lengths an octave."""
    step = 1 << max(0, tokens.bit_length() - 3)
    return -(-tokens // step) * step


def plan_runs(bounds: tuple[int, ...]) -> list[Run]:
    runs: list[Run] = []
    for start, stop in pairwise(bounds):
        if stop - start >= LONG_DOCUMENT_TOKENS:
            runs.append(Run(start, stop, standard_length(stop - start)))
        elif runs and runs[-1].stretched is None:
            runs[-1] = Run(runs[-1].start, stop, None)
        else:
            runs.append(Run(start, stop, None))
    return runs


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    if count := _equal_documents(block):
        q, k, v = (_as_batch(t, count) for t in (q, k, v))
        part = cudnn.forward(q, k, v, replace(block, documents=None))
        return Attended(_as_packed(part.out), part.lse.transpose(0, 1).flatten(1)[None], part.rng)
    outs, lses, rngs = [], [], []
    for run, kernel, own in _calls(block):
        part = kernel.forward(_rows(q, run), _rows(k, run), _rows(v, run), own)
        outs.append(part.out[: run.stop - run.start])
        lses.append(part.lse[..., : run.stop - run.start])
        rngs.append(part.rng)
    return Attended(_join(outs, 0), _join(lses, -1), rngs)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    if count := _equal_documents(block):
        lse = saved.lse[0].unflatten(1, (count, -1)).transpose(0, 1)
        dout, q, k, v, out = (_as_batch(t, count) for t in (dout, q, k, v, saved.out))
        dq, dk, dv = cudnn.backward(dout, q, k, v, replace(block, documents=None), Attended(out, lse, saved.rng))
        return _as_packed(dq), _as_packed(dk), _as_packed(dv)
    parts = []
    for (run, kernel, own), rng in zip(_calls(block), saved.rng, strict=True):
        tokens = run.stop - run.start
        lse = saved.lse[..., run.start : run.stop]
        if run.stretched:
            lse = F.pad(lse, (0, run.stretched - tokens), value=_NO_WEIGHT)
        douts, queries, keys, values, outs = (_rows(t, run) for t in (dout, q, k, v, saved.out))
        gradients = kernel.backward(douts, queries, keys, values, own, Attended(outs, lse, rng))
        parts.append([gradient[:tokens] for gradient in gradients])
    dq, dk, dv = (_join(list(pieces), 0) for pieces in zip(*parts, strict=True))
    return dq, dk, dv


def _documents(block: Block) -> Documents:
    assert block.documents is not None
    return block.documents


def _equal_documents(block: Block) -> int:
    """How many documents there are, if they can go to cuDNN as one batch; else 0."""
    lengths = _documents(block).lengths
    fits = min(lengths) == max(lengths) == standard_length(lengths[0]) and lengths[0] >= 128
    return len(lengths) if fits else 0


def _calls(block: Block) -> list[tuple[Run, Kernel, Block]]:
    documents = _documents(block)
    return [
        (run, cudnn, replace(block, documents=None))
        if run.stretched
        else (run, flash, replace(block, documents=documents.window(run.start, run.stop)))
        for run in documents.cached("runs", lambda: plan_runs(documents.bounds))
    ]


def _rows(tensor: Tensor, run: Run) -> Tensor:
    rows = tensor[run.start : run.start + run.stretched if run.stretched else run.stop]
    missing = (run.stretched or len(rows)) - len(rows)
    return F.pad(rows, (0, 0, 0, 0, 0, 0, 0, missing)) if missing else rows


def _as_batch(tensor: Tensor, count: int) -> Tensor:
    return tensor[:, 0].unflatten(0, (count, -1)).transpose(0, 1)


def _as_packed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(0, 1)[:, None]


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
