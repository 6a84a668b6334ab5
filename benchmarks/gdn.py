"""Gated DeltaNet: its delta rule beside FLA's, and a slice of Qwen3-Next beside stock Megatron and at length.

On Hopper, FLA's kernels and so all peers need Triton 3.7.1 or later. `stock-fused` also needs `causal-conv1d`.
"""

import random
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from benchmarks.datasets import mixed_lengths, random_dataset
from benchmarks.jobs import Job, run_jobs
from benchmarks.report import Report, Row, arguments
from benchmarks.throughput import STOCK_EXPERTS, where_time_goes, with_data
from benchmarks.timing import median_ms
from yunmo_megatron.kda import chunk_kda
from yunmo_megatron.kda.kernels import fla_lacks_gdn

SLICE = (
    "--recipe qwen3-next-80b-a3b --hybrid-layer-pattern GEGEGE*E --num-layers 8 --num-experts 64 --vocab-size 65536 "
    "--pipeline-model-parallel-size 1 --expert-model-parallel-size 1 --set megatron.use-distributed-optimizer=false "
    "--set megatron.overlap-grad-reduce=false"
)
"""One expert-parallel rank's share of four layers."""
_UNPACKED = f"{SLICE} --set megatron.dataloader-inter-document-masking=false --global-batch-size 2"
_SERIAL = (
    "--seq-length 524288 --global-batch-size 1 --set engine.recurrent_segment_tokens=32768 "
    "--set attention-init.segment_tokens=131072 --patch activation-offload"
)
_MEGATRONS_FUSIONS = (
    "--experimental-attention-variant gdn --linear-attention-freq 4 "
    "--gdn-pre-gated-delta-rule-fusion --gdn-gated-output-norm-fusion"
)
JOBS = {
    "ours": Job("ours", f"{_UNPACKED} --no-patch activation-checkpointing", profile=True),
    "stock": Job("stock", f"{_UNPACKED} {STOCK_EXPERTS}", is_peer=True),
    "stock-fused": Job("stock, GDN fusions", f"{_UNPACKED} {STOCK_EXPERTS} {_MEGATRONS_FUSIONS}", is_peer=True),
    "long": Job("ours, 524,288 packed tokens", f"{SLICE} {_SERIAL}", warm_up=1, steps=1),
}


def delta_rule(tokens: int = 32_768) -> Row:
    """Forward and backward on Qwen3-Next's heads, with the decay as Megatron initializes it."""
    from fla.ops.gated_delta_rule import chunk_gated_delta_rule

    normal, uniform = partial(torch.randn, device="cuda", dtype=torch.bfloat16), partial(torch.rand, device="cuda")
    q, k, v, dout = (normal(1, tokens, heads, 128) for heads in (16, 16, 32, 32))
    g = -(1 + 15 * uniform(32)) * torch.nn.functional.softplus(1 + normal(1, tokens, 32).float())
    leaves = [tensor.requires_grad_() for tensor in (q, k, v, g, uniform(1, tokens, 32))]

    def both_ways(kernel: Callable[..., Any]) -> object:
        return torch.autograd.grad(kernel(*leaves, use_qk_l2norm_in_kernel=True)[0], leaves, dout)

    kernels = {"ours, ms": chunk_kda} | ({} if fla_lacks_gdn() else {"FLA, ms": chunk_gated_delta_rule})
    return {"tokens": tokens} | median_ms({name: partial(both_ways, kernel) for name, kernel in kernels.items()})


def main() -> None:
    args = arguments(__doc__, ["delta-rule", *JOBS])
    report, jobs, rows = Report(args.json), [JOBS[part] for part in args.only if part in JOBS], list[Row]()
    with tempfile.TemporaryDirectory() as folder:
        lengths = [131_072] * 8 + mixed_lengths(random.Random(0), 1 << 20, 131_072)
        for row in run_jobs(with_data(jobs, random_dataset(Path(folder, "data"), lengths, 65_536))):
            rows.append(row)
            report.keep("A slice of Qwen3-Next", rows)
    if rows:
        report.add("A slice of Qwen3-Next", rows)
    for row in (row for row in rows if row.get("kernels")):
        report.add("One profiled step", where_time_goes(row))
    if "delta-rule" in args.only:
        report.add("The delta rule", [delta_rule()])


if __name__ == "__main__":
    main()
