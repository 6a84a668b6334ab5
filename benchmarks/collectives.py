"""What context-parallel attention sends and computes, counted on real CPU ranks over gloo.

The counts do not depend on the device. Sequences are 1/64 of a 524,288-token sample, and so are the documents.
"""

import json
import random
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode

from benchmarks.datasets import mixed_lengths
from benchmarks.report import Report, Row, arguments
from yunmo_megatron.attention import Documents, FusedAttention, RingAttention, UlyssesAttention
from yunmo_megatron.attention.ring_plan import plan_tiles

RANKS, TOKENS, SCALE, SAMPLES = 4, 8192, 64, 8
FORMS = {"multi-head": (8, 8, 8, 8), "2 key-value heads": (8, 2, 8, 8), "MLA": (8, 8, 12, 8)}
"""Heads, key-value heads, and the widths of keys and of values."""


class Counting(TorchDispatchMode):
    """Sees each collective as it is dispatched. `bytes` are those that leave this rank."""

    def __init__(self) -> None:
        super().__init__()
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operator is torch.ops.c10d.alltoall_base_.default:
            ranks = dist.ProcessGroup.unbox(args[2]).size()
            self.counts.update({"all-to-alls": 1, "bytes": args[1].nbytes * (ranks - 1) // ranks})
        elif operator in (torch.ops.c10d._allgather_base_.default, torch.ops.c10d._reduce_scatter_base_.default):
            self.counts.update(bytes=abs(args[0].nbytes - args[1].nbytes))
        elif operator is torch.ops.c10d.send.default:
            self.counts.update(bytes=args[0][0].nbytes)
        return operator(*args, **kwargs or {})


def count(module: UlyssesAttention, form: str, documents: Documents | None = None) -> list[Counter[str]]:
    """For the forward and the backward pass: this rank's collectives, and the bytes of all ranks."""
    heads, groups, width, value_width = FORMS[form]
    shapes = (heads, width), (groups, width), (groups, value_width)
    inputs = [torch.randn(TOKENS // RANKS, 1, *shape, requires_grad=True) for shape in shapes]
    with Counting() as forward:
        out = module(*inputs, documents=documents)
    with Counting() as backward:
        out.sum().backward()
    sent = torch.tensor([own.counts["bytes"] for own in (forward, backward)])
    dist.all_reduce(sent)
    forward.counts["bytes"], backward.counts["bytes"] = sent.tolist()
    return [forward.counts, backward.counts]


def ulysses_row(form: str, head_groups: int) -> Row:
    """At the least, a rank gets each number that its heads need and that it lacks, and sends their outputs back."""
    heads, groups, width, value_width = FORMS[form]
    numbers = (heads // RANKS + max(1, groups // RANKS)) * (width + value_width)
    least = 2 * 4 * numbers * TOKENS * (RANKS - 1)
    forward, backward = count(UlyssesAttention(FusedAttention(), dist.group.WORLD, head_groups=head_groups), form)
    return {
        "attention": form,
        "head groups": head_groups,
        "all-to-alls forward": forward["all-to-alls"],
        "all-to-alls backward": backward["all-to-alls"],
        "bytes over the least": (forward["bytes"] + backward["bytes"]) / least,
    }


def adaptive_row(degree: int, longest: int) -> Row:
    inner, _ = dist.new_subgroups(degree)
    ring, _ = dist.new_subgroups_by_enumeration([list(range(first, RANKS, degree)) for first in range(degree)])
    rng, size, sent, area = random.Random(0), ring.size(), Counter[bool](), Counter[bool]()
    for _ in range(SAMPLES):
        edges = torch.tensor([0, *mixed_lengths(rng, TOKENS * SCALE, longest)]).cumsum(0)
        documents = Documents(tuple((edges // SCALE).unique().tolist()))
        for adaptive in (False, True):
            module = UlyssesAttention(RingAttention(ring, adaptive=adaptive), inner)
            sent[adaptive] += sum(own["bytes"] for own in count(module, "multi-head", documents))
            mask = documents if adaptive else Documents((0, TOKENS))
            tiles = (tile for a in range(size) for b in range(size) for tile in plan_tiles(mask, a, b, size))
            area[adaptive] += sum(len(tile.queries) * len(tile.keys) for tile in tiles if not tile.diagonal)
    return {
        "Ulysses x ring": f"{degree} x {size}",
        "longest document": longest,
        "bytes skipped": 1 - sent[True] / sent[False],
        "off-diagonal work skipped": 1 - area[True] / area[False],
    }


def on_a_rank(rank: int, folder: str) -> None:
    torch.set_num_threads(1)
    dist.init_process_group("gloo", init_method=f"file://{folder}/store", rank=rank, world_size=RANKS)
    tables = {
        f"Ulysses on {RANKS} ranks": [*(ulysses_row(form, 1) for form in FORMS), ulysses_row("multi-head", 2)],
        "The adaptive hybrid": [adaptive_row(degree, longest) for degree in (1, 2) for longest in (32_768, 262_144)],
    }
    if rank == 0:
        Path(folder, "tables").write_text(json.dumps(tables))
    dist.destroy_process_group()


if __name__ == "__main__":
    report = Report(arguments(__doc__).json)
    with tempfile.TemporaryDirectory() as name:
        torch.multiprocessing.spawn(on_a_rank, (name,), RANKS)
        for title, rows in json.loads(Path(name, "tables").read_text()).items():
            report.add(title, rows)
