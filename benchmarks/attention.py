"""Core attention at 65,536 tokens, forward and backward, beside PyTorch's own."""

import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.varlen import varlen_attn

from benchmarks.datasets import mixed_lengths
from benchmarks.report import Report, Row, arguments
from benchmarks.timing import elapsed_ms, median_ms
from yunmo_megatron.attention import Documents, FusedAttention, MaxLogits
from yunmo_megatron.sequence import gather_sequence, scatter_sequence
from yunmo_megatron.sequence.zigzag import zigzag_order

TOKENS, HEADS, RANKS = 65_536, 32, 8


def inputs(width: int = 128, heads: int = HEADS) -> list[Tensor]:
    """Queries, keys, values, and the output's gradient."""
    make = partial(torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    return [make(TOKENS, 1, heads, own) for own in (width, width, 128, 128)]


def both_ways(attend: Callable[..., Tensor], tensors: list[Tensor]) -> Callable[[], Any]:
    return lambda: torch.autograd.grad(attend(*tensors[:3]), tensors[:3], tensors[3])


def bare(q: Tensor, k: Tensor, v: Tensor, batch: int = 1) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        out = F.scaled_dot_product_attention(
            *(t.view(batch, -1, *t.shape[2:]).transpose(1, 2) for t in (q, k, v)), is_causal=True
        )
    return out.transpose(1, 2).reshape(v.shape)


def varlen(q: Tensor, k: Tensor, v: Tensor, documents: Documents) -> Tensor:
    edges, longest = documents.cu_seqlens("cuda"), max(documents.lengths)
    out = varlen_attn(q.squeeze(1), k.squeeze(1), v.squeeze(1), edges, edges, longest, longest, window_size=(-1, 0))
    return out.unsqueeze(1)


def row(case: str, peer: str, times: dict[str, float]) -> Row:
    ratio = times["ours"] / times["peer"]
    return {"case": case, "ours, ms": times["ours"], "peer": peer, "peer, ms": times["peer"], "ratio": ratio}


def against(case: str, name: str, ours: Callable[..., Tensor], peer: Callable[..., Tensor], width: int = 128) -> Row:
    tensors = inputs(width)
    return row(case, name, median_ms({"ours": both_ways(ours, tensors), "peer": both_ways(peer, tensors)}, 3))


def sliding_window() -> Row:
    return against("a window of 4,096", "no window", FusedAttention(window=4096), FusedAttention())


def own_kernels(tokens: int, batch: int, groups: int, width: int) -> Row:
    """A micro-batch, ten times over, so that the card reaches its power limit."""
    make = partial(torch.randn, device="cuda", dtype=torch.bfloat16, requires_grad=True)
    tensors = [make(tokens, batch, heads, width) for heads in (HEADS, groups, groups, HEADS)]
    rivals = {"ours": FusedAttention(), "peer": FusedAttention(own_kernels=False)}
    steps = {name: both_ways(attend, tensors) for name, attend in rivals.items()}
    times = median_ms({name: lambda step=step: all(step() for _ in range(10)) for name, step in steps.items()})
    case = f"{batch} x {tokens:,} tokens, heads of {width} in {groups} groups"
    return row(case, "cuDNN", {k: ms / 10 for k, ms in times.items()})


def heads_of_64(groups: int) -> Row:
    """`dense-1b`'s micro-batch."""
    return own_kernels(4096, 8, groups, 64)


def fresh_mixes(steps: int = 40) -> list[Row]:
    """New lengths at every step. Sums, not medians: the steps that make cuDNN plan a new shape count in full."""
    tensors, rng, times = inputs(), random.Random(0), []
    for _ in range(2 * steps):
        documents = Documents.from_lengths(mixed_lengths(rng, TOKENS, 32_768))
        rivals = {"ours": FusedAttention(), "peer": varlen}
        times.append({k: elapsed_ms(both_ways(partial(f, documents=documents), tensors)) for k, f in rivals.items()})
    return [
        row(f"mixed lengths, mean of steps {case}", "varlen_attn", {k: sum(t[k] for t in part) / steps for k in rivals})
        for case, part in ((f"1-{steps}", times[:steps]), (f"{steps + 1}-{2 * steps}", times[steps:]))
    ]


def ulysses_local_work() -> Row:
    """One of eight ranks' tensors and token order. The group has one member, so the exchange is a device copy."""
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1)
    group, order, tensors = (
        dist.group.WORLD,
        zigzag_order(TOKENS, RANKS, torch.device("cuda")),
        inputs(heads=HEADS // RANKS),
    )

    def exchanged(*parts: Tensor) -> Tensor:
        out = FusedAttention()(*gather_sequence([part.unsqueeze(2) for part in parts], group, order)())
        return torch.stack(scatter_sequence([out], group, order)(), dim=3).flatten(2, 4)

    times = median_ms({"ours": both_ways(exchanged, tensors), "peer": both_ways(FusedAttention(), tensors)})
    dist.destroy_process_group()
    return row(f"Ulysses, local work of one of {RANKS} ranks", "the core alone", times)


if __name__ == "__main__":
    report, core = Report(arguments(__doc__).json), FusedAttention()
    equal, tracked = Documents.from_lengths([8192] * 8), partial(MaxLogits.empty, HEADS, device="cuda")
    rows = [
        against("one document", "cuDNN SDPA", core, bare),
        against("one document, MLA's widths", "cuDNN SDPA", core, bare, 192),
        against("max logits, no row above tau", "cuDNN SDPA", partial(core, max_logits=tracked(100.0)), bare),
        against("max logits, every row above tau", "cuDNN SDPA", partial(core, max_logits=tracked(0.0)), bare),
        against("documents of 8,192", "cuDNN SDPA, as a batch", partial(core, documents=equal), partial(bare, batch=8)),
        sliding_window(),
        *fresh_mixes(),
        ulysses_local_work(),
        own_kernels(8192, 2, 8, 128),
        heads_of_64(8),
        heads_of_64(HEADS),
    ]
    report.add(f"{HEADS} heads of 128, {TOKENS:,} tokens", rows)
