"""FP8's losses beside bf16's, over 500 steps of MuonClip on real text (the built-in corpus, by bytes)."""

from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from benchmarks.jobs import Job, Result, run_jobs
from benchmarks.losses import DENSE, HYBRID, series
from benchmarks.report import Report, Row, arguments

STEPS, WINDOW = 500, 50
_EXPERTS = (
    "--hybrid-layer-pattern K-KEKE+E --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 512 "
    "--moe-shared-expert-intermediate-size 512 --moe-router-dtype fp32 --no-patch activation-checkpointing"
)
MODELS = {"dense": DENSE, "hybrid": f"{HYBRID} {_EXPERTS}"}
RUNS = {
    "bf16": "",
    "bf16, another seed": "--seed 4321",
    "tensorwise": "--patch fp8",
    "blockwise": "--patch fp8 --fp8-recipe blockwise",
    "tensorwise, output layer too": "--patch fp8 --fp8-output-proj",
}


SEEDS = 1, 2, 3
_SEEDED = {
    "bf16": "",
    "bf16 again": "",
    "tensorwise": RUNS["tensorwise"],
    "tensorwise, gradients in E5M2": f"{RUNS['tensorwise']} --fp8-format hybrid",
    "blockwise": RUNS["blockwise"],
}
"""For each seed. Attention's atomic sums make two bf16 runs drift apart, which shows how much of a gap is chance."""


def jobs_of(model: str, runs: dict[str, str], seed: str = "") -> list[Job]:
    common = f"{MODELS[model]} --patch muonclip --lr 3e-3 {seed}"
    return [Job(name, f"{common} {flags}", warm_up=0, steps=STEPS) for name, flags in runs.items()]


def summaries(groups: list[list[Job]]) -> list[list[Row]]:
    """All jobs run at once. Each is compared with the first of its group."""
    results = run_jobs([job for group in groups for job in group], together=True)
    return [[summary(run, runs[0]) for run in runs] for runs in ([next(results) for _ in group] for group in groups)]


def summary(result: Result, baseline: Result) -> Row:
    """Another seed draws other batches too, so its gap is only meaningful as a mean over many steps."""
    row: Row = {"run": result["trainer"], "losses": series(result, "loss")}
    if losses := row["losses"]:
        row[f"mean of last {WINDOW} losses"] = mean(losses[-WINDOW:])
    if losses and (expected := series(baseline, "loss")):
        row["over bf16, %"] = 100 * (mean(losses[-WINDOW:]) / mean(expected[-WINDOW:]) - 1)
    shares = {name: series(result, f"fp8_{name}") for name in ("underflow", "overflow", "requantized")}
    return row | {f"{name}, %": 100 * mean(values) for name, values in shares.items() if values}


def smoothed(losses: list[float]) -> list[float]:
    return [mean(losses[max(0, step + 1 - WINDOW) : step + 1]) for step in range(len(losses))]


def plot(tables: dict[str, list[Row]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.4 * len(tables)), layout="constrained")
    for (losses, gaps), (model, rows) in zip(
        figure.subplots(len(tables), 2, squeeze=False), tables.items(), strict=True
    ):
        baseline = smoothed(rows[0]["losses"])
        for row in rows:
            curve, style = smoothed(row["losses"]), "--" if row["run"].startswith("bf16") else "-"
            losses.plot(curve, style, label=row["run"], linewidth=1.2)
            gaps.plot([100 * (a / b - 1) for a, b in zip(curve, baseline, strict=False)], style, linewidth=1.2)
        losses.set(title=f"{model}: loss, mean of {WINDOW} steps", xlabel="step", ylim=(None, 3))
        gaps.set(title=f"{model}: over bf16's, in %", xlabel="step")
        losses.legend()
        for axes in (losses, gaps):
            axes.grid(alpha=0.3)
    figure.savefig(path, dpi=100)


def main() -> None:
    args = arguments(__doc__, [*MODELS, "dense-seeds"], plots=True)
    report, models = Report(args.json), [part for part in args.only if part in MODELS]
    for model, rows in zip(models, summaries([jobs_of(model, RUNS) for model in models]), strict=True):
        report.add(model, rows)
    if args.plot and models:
        plot(report.tables, args.plot)
    if "dense-seeds" in args.only:
        tables = summaries([jobs_of("dense", _SEEDED, f"--seed {seed}") for seed in SEEDS])
        report.add("dense-seeds", [{"seed": s} | row for s, rows in zip(SEEDS, tables, strict=True) for row in rows])


if __name__ == "__main__":
    main()
