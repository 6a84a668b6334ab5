"""Tokens per second on one GPU: ours beside stock Megatron with Transformer Engine, in bf16 and in FP8."""

import re
import statistics
import tempfile
from collections import Counter
from dataclasses import replace
from pathlib import Path

from benchmarks.datasets import random_dataset
from benchmarks.jobs import Job, Result, run_jobs
from benchmarks.report import Report, Row, arguments

NOMINAL_TFLOPS = 989
NONE_OF_OURS = "--no-patch fused-loss,fused-ops,activation-checkpointing"
"""Leaves `compat`, without which Megatron does not start, `attention-init` for MLA's geometry, and kernel presets."""
STOCK = (
    f"{NONE_OF_OURS} --transformer-impl transformer_engine --cross-entropy-loss-fusion --cross-entropy-fusion-impl te"
)
STOCK_EXPERTS = f"{STOCK} --moe-permute-fusion --moe-router-fusion"
FP8 = "--fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 1024 --fp8-amax-compute-algo max"
_ALL_KEPT = "--no-patch activation-checkpointing"
_ONE_RANK = (
    "--no-patch muonclip,ulysses --pipeline-model-parallel-size 1 --context-parallel-size 1 "
    "--expert-model-parallel-size 1 --set megatron.use-distributed-optimizer=false "
    "--set megatron.overlap-grad-reduce=false --set megatron.dataloader-inter-document-masking=false"
)
MODELS = {
    "dense-1b": "--recipe dense-1b",
    "hybrid-1b": f"--recipe hybrid-1b {_ALL_KEPT}",
    "llama-8b-slice": (
        "--recipe dense-1b --num-layers 8 --hidden-size 4096 --ffn-hidden-size 14336 --vocab-size 65536 "
        "--seq-length 8192 --micro-batch-size 2 --global-batch-size 8"
    ),
    "kimi-linear-slice": (
        f"--recipe kimi-linear-48b {_ONE_RANK} {_ALL_KEPT} --hybrid-layer-pattern K-KEKE+E --num-experts 32 "
        "--vocab-size 65536 --seq-length 32768 --global-batch-size 2"
    ),
    "64-experts": (
        "--recipe dense-1b --num-layers 12 --hidden-size 1024 --num-attention-heads 8 --num-query-groups 4 "
        "--vocab-size 65536 --num-experts 64 --moe-router-topk 8 --moe-ffn-hidden-size 768 --moe-router-dtype fp32"
    ),
}


def jobs_of(name: str) -> list[Job]:
    """Ours first, then the peers. Adam, unless a job's name says otherwise."""
    model = MODELS[name]
    stock = f"{model} {STOCK_EXPERTS if '--num-experts' in model else STOCK}"
    jobs = [Job("ours", model, profile=True)]
    if name in ("dense-1b", "hybrid-1b"):
        jobs.append(Job("ours, no Transformer Engine or apex", model, hide_libraries=True))
        jobs.append(Job("ours, MuonClip", f"{model} --patch muonclip"))
    elif name == "kimi-linear-slice":
        jobs.append(Job("ours, MuonClip", model.replace("--no-patch muonclip,", "--no-patch ")))
    jobs += [Job("stock, bf16", stock, is_peer=True), Job("stock, FP8", f"{stock} {FP8}", is_peer=True)]
    return jobs + [Job("transformers + Liger", "8", "transformers")] * (name == "dense-1b")


def fp8_jobs_of(name: str) -> list[Job]:
    """Our FP8 first, then what it has to beat, then its variants."""
    ours, peers = f"{MODELS[name]} --patch fp8", {job.name: job for job in jobs_of(name)}
    jobs = [Job("ours, FP8", ours, profile=True)]
    jobs.append(peers["stock, FP8"] if "--recipe dense-1b" in ours else Job("ours, bf16", MODELS[name]))
    jobs.append(Job("ours, FP8, output layer too", f"{ours} --fp8-output-proj", profile=True))
    if name == "dense-1b":
        jobs.append(Job("ours, FP8, MuonClip", f"{ours} --patch muonclip"))
        jobs.append(Job("ours, FP8, gradients in E4M3", f"{ours} --fp8-format e4m3"))
        jobs.append(Job("ours, FP8, fast input gradients", f"{ours} --set fp8.fast_input_gradients=true"))
    return jobs + [Job("ours, FP8, blockwise", f"{ours} --fp8-recipe blockwise")] * (name != "llama-8b-slice")


def muonclip_jobs_of(name: str) -> list[Job]:
    """Both optimizers at a learning rate of 0, and then training, with more steps since the difference is small.

    The power that a step draws, and so its speed, depends on the activations. Adam changes those sooner than MuonClip.
    """
    jobs = {job.name: replace(job, steps=12, profile=False) for job in jobs_of(name)}
    pair = [jobs["ours"], jobs["ours, MuonClip"]]
    return [replace(job, name=f"{job.name}, same weights", arguments=f"{job.arguments} --lr 0") for job in pair] + pair


JOBS = {name: jobs_of(name) for name in MODELS} | {f"{name}-fp8": fp8_jobs_of(name) for name in MODELS}
JOBS |= {f"{name}-muonclip": muonclip_jobs_of(name) for name in ("dense-1b", "kimi-linear-slice")}
_KINDS = {
    "max logits": "_max_logits",
    "attention": "sdpa|fmha|flash|cudnn|^_(attention_forward|attention_backward|prepare_rows|store_dq)$",
    "optimizer and gradient scaling": (
        "_symmetric_|nvjet_sm90_hsh|^_(scale_and_add|add_gradients|normalize|update)$|multi_tensor_apply|Adam"
    ),
    "matrix products with SwiGLU or the softmax inside": "^_product$",
    "quantizing, with the norms and SwiGLU inside": "^(first_pass|inverse_rms|transpose)$",
    "checking scales, and quantizing again": "^second_pass$",
    "grouped FP8 products": "^(grouped_product|add_grouped_products)$",
    "the experts' weight gradients": "^_add_weight_gradients$",
    "other matrix products": "nvjet|gemm|Gemm|cutlass",
    "KDA, convolution and gated norm": "^(kda|gdn)_|chunk_|causal_conv1d|l2norm|gated",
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
            for row in (row for row in rows if row.get("kernels")):
                which = "" if row is ours else f" ({row['trainer']})"
                report.add(f"{part}: one profiled step{which}", where_time_goes(row))


if __name__ == "__main__":
    main()
