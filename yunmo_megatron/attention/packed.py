"""A `Kernel` for packed documents on a GPU: cuDNN for each long document, FlashAttention for each run of short ones.

cuDNN builds a plan for every new length, which takes far longer than the kernel itself. So a long document is
extended to one of a few standard lengths with the tokens that follow it, or with zeros. Under a causal mask the
extra tokens do not affect the document's outputs.
"""

from dataclasses import dataclass, replace
from itertools import pairwise

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.attention import cudnn, flash
from yunmo_megatron.attention.block import PADDING_LSE, Attended, Block, Gradients, Kernel
from yunmo_megatron.attention.narrow import OwnBackward
from yunmo_megatron.attention.triangles import LEAST_WINDOW, Triangles
from yunmo_megatron.sequence import Documents

LONG_DOCUMENT_TOKENS = 4096


@dataclass(frozen=True)
class Run:
    """The tokens `[start, stop)` of one kernel call: one long document, or consecutive short ones."""

    start: int
    stop: int
    stretched: int | None
    """The standard length, in tokens, to which a long document is extended. None for short documents."""


def standard_length(tokens: int) -> int:
    """`tokens` rounded up to three significant bits, which leaves four lengths between two powers of two."""
    step = 1 << max(0, tokens.bit_length() - 3)
    return -(-tokens // step) * step


def plan_runs(bounds: tuple[int, ...]) -> list[Run]:
    """Group documents into kernel calls. `bounds` holds token offsets: 0, then the end of each document."""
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
    """See `Kernel.forward`. `block.documents` must be given."""
    if count := _batchable_documents(block):
        q, k, v = (_as_batch(t, count) for t in (q, k, v))
        part = for_one_document(len(q), block).forward(q, k, v, replace(block, documents=None))
        return Attended(_as_packed(part.out), part.lse.transpose(0, 1).flatten(1)[None], part.rng)
    outs, lses, rngs = [], [], []
    for run, kernel, run_block in _kernel_calls(block):
        part = kernel.forward(_run_tokens(q, run), _run_tokens(k, run), _run_tokens(v, run), run_block)
        outs.append(part.out[: run.stop - run.start])
        lses.append(part.lse[..., : run.stop - run.start])
        rngs.append(part.rng)
    return Attended(_join(outs, 0), _join(lses, -1), rngs)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    """See `Kernel.backward`."""
    if count := _batchable_documents(block):
        lse = saved.lse[0].unflatten(1, (count, -1)).transpose(0, 1)
        dout, q, k, v, out = (_as_batch(t, count) for t in (dout, q, k, v, saved.out))
        dq, dk, dv = for_one_document(len(q), block).backward(
            dout, q, k, v, replace(block, documents=None), Attended(out, lse, saved.rng)
        )
        return _as_packed(dq), _as_packed(dk), _as_packed(dv)
    parts = []
    for (run, kernel, run_block), rng in zip(_kernel_calls(block), saved.rng, strict=True):
        tokens = run.stop - run.start
        lse = saved.lse[..., run.start : run.stop]
        if run.stretched:
            lse = F.pad(lse, (0, run.stretched - tokens), value=PADDING_LSE)
        douts, queries, keys, values, outs = (_run_tokens(t, run) for t in (dout, q, k, v, saved.out))
        gradients = kernel.backward(douts, queries, keys, values, run_block, Attended(outs, lse, rng))
        parts.append([gradient[:tokens] for gradient in gradients])
    dq, dk, dv = (_join(list(pieces), 0) for pieces in zip(*parts, strict=True))
    return dq, dk, dv


def for_one_document(tokens: int, block: Block) -> Kernel:
    """The fastest kernel for a batch of documents of so many tokens each, given that cuDNN supports them."""
    if block.window is None or block.window >= tokens:
        kernel: Kernel = cudnn
    else:
        kernel = Triangles(cudnn) if LEAST_WINDOW <= block.window <= tokens // 2 else flash
    return OwnBackward(kernel) if block.own_kernels else kernel


def _documents(block: Block) -> Documents:
    assert block.documents is not None
    return block.documents


def _batchable_documents(block: Block) -> int:
    """The number of documents if all have one standard length, so that cuDNN can take them as a batch; else 0."""
    lengths = _documents(block).lengths
    fits = min(lengths) == max(lengths) == standard_length(lengths[0]) and lengths[0] >= 128
    return len(lengths) if fits else 0


def _kernel_calls(block: Block) -> list[tuple[Run, Kernel, Block]]:
    documents = _documents(block)
    return [
        (run, for_one_document(run.stretched, block), replace(block, documents=None))
        if run.stretched
        else (run, flash, replace(block, documents=documents.window(run.start, run.stop)))
        for run in documents.cached("runs", lambda: plan_runs(documents.bounds))
    ]


def _run_tokens(tensor: Tensor, run: Run) -> Tensor:
    rows = tensor[run.start : run.start + run.stretched if run.stretched else run.stop]
    missing = (run.stretched or len(rows)) - len(rows)
    return F.pad(rows, (0, 0, 0, 0, 0, 0, 0, missing)) if missing else rows


def _as_batch(tensor: Tensor, count: int) -> Tensor:
    return tensor[:, 0].unflatten(0, (count, -1)).transpose(0, 1)


def _as_packed(tensor: Tensor) -> Tensor:
    return tensor.transpose(0, 1).flatten(0, 1)[:, None]


def _join(parts: list[Tensor], dim: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, dim)
