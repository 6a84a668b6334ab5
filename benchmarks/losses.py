"""Losses on real text (the built-in corpus, by bytes): AdamW and MuonClip, QK-Clip, and `fused-ops` on and off."""

from pathlib import Path
from statistics import mean

from matplotlib.figure import Figure

from benchmarks.jobs import Job, Result, run_jobs
from benchmarks.report import Report, Row, arguments

_SIZE = (
    "--hidden-size 512 --ffn-hidden-size 1536 --vocab-size 257 --seq-length 1024 --micro-batch-size 16 "
    "--global-batch-size 16 --num-workers 0"
)
DENSE = f"--recipe dense-1b {_SIZE} --num-layers 8 --num-attention-heads 8 --num-query-groups 8"
HYBRID = (
    f"--recipe hybrid-1b {_SIZE} --hybrid-layer-pattern K-K-K-+- --num-attention-heads 4 --linear-num-key-heads 4 "
    "--linear-num-value-heads 4"
)
_GROWING = f"{DENSE} --patch muonclip --lr 0.02 --lr-decay-style constant --weight-decay 0"
_UNFUSED = "--no-patch fused-ops --set attention-init.own_kernels=false --set fused-loss.softmax_in_product=false"
STEPS = 400
RUNS = {
    "rates": {
        f"{name}, {lr:g}": f"{DENSE} {flags} --lr {lr}"
        for name, flags, rates in (
            ("AdamW", "", (1e-4, 3e-4, 1e-3)),
            ("MuonClip", "--patch muonclip", (1e-3, 3e-3, 1e-2)),
        )
        for lr in rates
    },
    "clip": {
        # A logit is exact above tau, so the run without the clip gets a tau below all of them.
        "no clip": f"{_GROWING} --set muonclip.qk_clip_enabled=false --set muonclip.qk_clip_tau=0.01",
        "tau = 100": _GROWING,
    },
    "fused-ops": {
        f"{name}, {state}": f"{model} --patch muonclip --lr 1e-3 {flags}"
        for name, model in (("dense", DENSE), ("hybrid", HYBRID))
        for state, flags in (("on", ""), ("off", _UNFUSED))
    },
}


def series(result: Result, key: str) -> list[float]:
    return [record[key] for record in result.get("records", []) if key in record]


def summary(result: Result) -> Row:
    losses, logits = series(result, "loss"), series(result, "max_logit")
    final = mean(losses[-20:]) if losses else None
    return {
        "run": result["trainer"],
        "mean of last 20 losses": final,
        "largest logit": max(logits, default=None),
        "losses": losses,
        "logits": logits,
    }


def plot(tables: dict[str, list[Row]], path: Path) -> None:
    figure = Figure(figsize=(11, 3.8), layout="constrained")
    losses, logits = figure.subplots(1, 2)
    for row in tables.get("rates", []):
        smooth = [mean(row["losses"][max(0, step - 9) : step + 1]) for step in range(len(row["losses"]))]
        losses.plot(smooth, "--" if "AdamW" in row["run"] else "-", label=row["run"], linewidth=1.2)
    for row in tables.get("clip", []):
        logits.plot(row["logits"], label=row["run"], linewidth=1.2)
    losses.set(title="loss, mean of 10 steps, by optimizer and peak rate", ylim=(None, 3))
    logits.set(title="largest attention logit at a constant rate of 0.02", yscale="log")
    for axes in (losses, logits):
        axes.set_xlabel("step")
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig(path, dpi=100)


def main() -> None:
    args = arguments(__doc__, list(RUNS), plots=True)
    report = Report(args.json)
    jobs = [
        Job(name, flags, warm_up=0, steps=100 if part == "fused-ops" else STEPS)
        for part in args.only
        for name, flags in RUNS[part].items()
    ]
    results = run_jobs(jobs, together=True)
    for part in args.only:
        rows = [summary(next(results)) for _ in RUNS[part]]
        for on, off in zip(rows[::2], rows[1::2], strict=True) if part == "fused-ops" else ():
            gaps = (abs(a / b - 1) for a, b in zip(on["losses"], off["losses"], strict=False))
            on["largest relative gap at any step"] = max(gaps, default=None)
        report.add(part, rows)
    if args.plot:
        plot(report.tables, args.plot)


if __name__ == "__main__":
    main()
