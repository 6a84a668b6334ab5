"""Tokens per second on one GPU: ours, stock Megatron without Transformer Engine, and transformers + Liger."""

import re
import statistics
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.datasets import random_dataset
from benchmarks.jobs import Job, Result, run_jobs
from benchmarks.report import Report, Row, arguments

NOMINAL_TFLOPS = 989
STOCK = "--no-patch fused-loss,fused-ops,activation-checkpointing"
"""Leaves `compat`, `attention-init` and the kernel presets."""
STOCK_HYBRID = (
    f"--recipe hybrid-1b {STOCK} --recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
)
_DENSE, _HYBRID = "--recipe dense-1b", "--recipe hybrid-1b --patch muonclip"
_EXPERTS = (
    f"{_DENSE} --num-layers 12 --hidden-size 1024 --num-attention-heads 8 --num-query-groups 4 --vocab-size 65536 "
    "--num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-router-dtype fp32 --micro-batch-size 8"
)
JOBS = {
    "dense": [
        Job("ours, MuonClip, micro-batch 8", f"{_DENSE} --patch muonclip", profile=True),
        Job("ours, Adam, micro-batch 8", _DENSE),
        Job("transformers + Liger, micro-batch 8", "8", "transformers"),
        Job("stock, Adam, micro-batch 1", f"{_DENSE} {STOCK},attention-init --micro-batch-size 1", warm_up=1, steps=2),
        Job(
            "stock + attention-init, its Muon, micro-batch 2",
            f"{_DENSE} {STOCK} --optimizer muon --micro-batch-size 2",
            steps=3,
        ),
    ],
    "hybrid": [
        Job("ours, MuonClip, keep_layers=30", f"{_HYBRID} --set activation-checkpointing.keep_layers=30", profile=True),
        Job("ours, MuonClip, all layers recomputed", _HYBRID),
        Job("stock + attention-init, Adam, full recompute", STOCK_HYBRID),
    ],
    "experts": [
        Job("ours, Adam, micro-batch 8", _EXPERTS, profile=True),
        Job("the same with stock's loop over experts", f"{_EXPERTS} --set fused-ops.grouped_experts=false", steps=3),
        Job("stock + attention-init, Adam, micro-batch 8", f"{_EXPERTS} {STOCK}", steps=3),
    ],
}
_KINDS = {
    "max logits": "_max_logits",
    "attention": "sdpa|fmha|flash|cudnn|^_(forward|backward|prepare|round)$",
    "optimizer and gradient scaling": "_symmetric_product|nvjet_sm90_hsh|_scale_and_add|multi_tensor_apply|Adam",
    "matrix products with SwiGLU or the softmax inside": "^_product$",
    "other matrix products": "nvjet|gemm|Gemm|cutlass",
    "KDA, convolution and gated norm": "chunk_|causal_conv1d|l2norm|gated",
    "cross-entropy": "cross_entropy",
    "SwiGLU": "^_(weighted_)?(fwd|bwd)_kernel",
    "RMSNorm and rotary": "rms_norm|layer_norm|_rotate",
    "copies, additions and the rest": "",
}


def where_time_goes(result: Result) -> list[Row]:
    """Kernel times are the profiled step's. The whole is the median step, since starting the profiler takes time."""
    step_ms = 1e3 * statistics.median(result["seconds"][result["job"]["warm_up"] : -1])
    totals: Counter[str] = Counter()
    for kernel, ms in result["kernels"].items():
        totals[next(kind for kind, pattern in _KINDS.items() if re.search(pattern, kernel))] += ms
    totals["the GPU waits"] = step_ms - totals.total()
    return [{"work": kind, "ms": ms, "share": ms / step_ms} for kind, ms in totals.most_common()]


def with_data(jobs: list[Job], data: Path) -> list[Job]:
    extra = {"megatron": f" --data-path {data}"}
    return [Job(**vars(job) | {"arguments": job.arguments + extra.get(job.trainer, "")}) for job in jobs]


def main() -> None:
    args = arguments(__doc__, list(JOBS))
    report = Report(args.json)
    with tempfile.TemporaryDirectory() as folder:
        data = random_dataset(Path(folder, "data"), [65_536] * 32, 65_536)
        results = run_jobs(with_data([job for part in args.only for job in JOBS[part]], data))
        for part in args.only:
            rows = [next(results) for _ in JOBS[part]]
            ours = rows[0]
            for row in (row for row in rows if "tokens/s" in row and "tokens/s" in ours):
                row["MFU"] = row["tokens/s"] * ours["GFLOP/token"] / 1e3 / NOMINAL_TFLOPS
                row["first row's speed-up"] = ours["tokens/s"] / row["tokens/s"]
            report.add(part, rows)
            if ours.get("kernels"):
                report.add(f"{part}: one profiled step", where_time_goes(ours))


if __name__ == "__main__":
    main()
