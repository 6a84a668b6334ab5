"""`hybrid-1b` from 32,768 tokens to a million on one GPU, beside stock Megatron, and beside `yunmo plan`."""

import random
import tempfile
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.datasets import mixed_lengths, random_dataset
from benchmarks.jobs import Job, run_jobs
from benchmarks.report import Report, Row, arguments
from benchmarks.throughput import STOCK

_FULL_RECOMPUTE = "--recompute-granularity full --recompute-method uniform --recompute-num-layers 1"
STOCK_HYBRID = f"--recipe hybrid-1b {STOCK} {_FULL_RECOMPUTE}"
OURS = "--recipe hybrid-1b-1m"
_WHOLE = "--set megatron.dataloader-inter-document-masking=false"
CASES = {
    "32k": [("stock", 32_768), ("ours", 32_768)],
    "64k": [("stock", 65_536), ("ours", 65_536)],
    "128k": [("ours", 131_072)],
    "256k": [("ours", 262_144)],
    "1m": [("ours, packed", 1_048_576)],
    "1m-document": [("ours", 1_048_576)],
}
ARGUMENTS = {"stock": STOCK_HYBRID, "ours": f"{OURS} {_WHOLE}", "ours, packed": OURS}


def plot(rows: list[Row], path: Path) -> None:
    figure = Figure(figsize=(11, 3.2), layout="constrained")
    for axes, key in zip(figure.subplots(1, 3), ("tokens/s", "device GiB", "host GiB"), strict=True):
        for name in ARGUMENTS:
            done = [row for row in rows if row["trainer"] == name and key in row]
            axes.plot([row["tokens"] for row in done], [row[key] for row in done], "o-", label=name)
        for row in (row for row in rows if "failure" in row and key == "device GiB"):
            axes.plot(row["tokens"], 80, "x", color="C0")
            axes.annotate(f"  {row['trainer']}: {row['failure']}", (row["tokens"], 80), va="center")
        axes.set_xscale("log", base=2)
        axes.set_xticks([1 << power for power in range(15, 21)], ["32k", "64k", "128k", "256k", "512k", "1M"])
        axes.set(title=key, xlabel="tokens in a step", ylim=(0, 1.08 * axes.get_ylim()[1]))
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    args = arguments(__doc__, list(CASES), plots=True)
    report, cases, rng = Report(args.json), [case for part in args.only for case in CASES[part]], random.Random(0)
    with tempfile.TemporaryDirectory() as folder:
        # Half of the tokens are in documents of the full 131,072.
        data = random_dataset(Path(folder, "data"), [131_072] * 16 + mixed_lengths(rng, 1 << 21, 131_072), 128_256)
        jobs = [
            Job(
                name,
                f"{ARGUMENTS[name]} --seq-length {tokens} --data-path {data}",
                warm_up=0 if slow else 1,
                is_peer=name == "stock",
                steps=1 if slow else max(2, 98_304 // tokens),
            )
            for name, tokens in cases
            for slow in [name == "ours" and tokens > 500_000]  # its step takes minutes
        ]
        rows: list[Row] = []
        for (_, tokens), result in zip(cases, run_jobs(jobs), strict=True):
            rows.append({"tokens": tokens} | result)
            report.keep("hybrid-1b", rows)
    report.add("hybrid-1b", rows)
    if args.plot:
        plot(rows, args.plot)


if __name__ == "__main__":
    main()
