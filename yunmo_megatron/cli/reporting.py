"""The `report` command: plots of one or more `--metrics` files, with a panel for each metric."""

import math
import statistics
from argparse import Namespace
from collections.abc import Iterator, Mapping
from typing import Any

from matplotlib.figure import Figure

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.training.metrics import read_metrics

Records = list[dict[str, Any]]
_PANELS = {
    "loss": "loss",
    "validation": "validation loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "tokens_per_second": "tokens/s",
    "tokens": "tokens seen",
    "batch_size": "batch size",
    "mfu": "MFU",
    "peak_memory_gib": "peak memory, GiB",
    "aux_losses": "auxiliary losses",
    "expert_load": "experts' load, of an even share",
    "max_logit": "largest attention logit",
    "clipped_heads": "clipped heads",
}
_CAUSES = {"non_finite": "not finite", "loss_spike": "loss spike", "grad_norm_spike": "gradient-norm spike"}
_OUTCOMES = {"report": "trained on", "stop": "stopped", "skip": "skipped", "rollback": "back to step {}, and skipped"}
_NOT_DRAWN = {("expert_load", "idle")}
"""A count, on a panel of ratios."""


def report(args: Namespace) -> None:
    """Print a summary of each of `args.files`, and draw their curves to the image `args.output`."""
    stems_differ = len({path.stem for path in args.files}) == len(args.files)
    runs = join_stages({path.stem if stems_differ else str(path): read_metrics(path) for path in args.files})
    for name, records in runs.items():
        print(*_summary(name, records), sep="\n  ")
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        draw(runs).savefig(args.output, dpi=110)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {args.output}: {error}") from None
    print(f"Wrote {args.output}")


def join_stages(files: Mapping[str, Records]) -> dict[str, Records]:
    """The runs, by name. A file that begins a stage is joined to the first one that ends just before it."""
    runs = {name: records for name, records in files.items() if not records or "stage_start" not in records[0]}
    for name in sorted((name for name in files if name not in runs), key=lambda name: files[name][0]["step"]):
        start = files[name][0]["stage_start"]
        before = next((other for other, records in runs.items() if records and records[-1]["step"] == start - 1), None)
        runs[f"{before} + {name}" if before else name] = (runs.pop(before) if before else []) + files[name]
    return runs


def draw(runs: Mapping[str, Records]) -> Figure:
    """A panel for each metric, with a line for each run and named part, and marks at stages and bad steps."""
    keys = [key for key in _PANELS if any(_curves(records, key) for records in runs.values())]
    stages = {start: stage for records in runs.values() for start, stage in _stages(records).items()}
    bad_steps = [record["step"] for records in runs.values() for record in records if "bad_step" in record]
    rows = max(1, math.ceil(len(keys) / 2))
    figure = Figure(figsize=(11, 3 * rows), layout="constrained")
    for index, key in enumerate(keys):
        axes, has_parts = figure.add_subplot(rows, 2, index + 1, title=_PANELS[key], xlabel="step"), False
        for name, records in runs.items():
            for part, points in _curves(records, key).items():
                label = name if not part else part if len(runs) == 1 else f"{name}: {part}"
                axes.plot(*zip(*points, strict=True), label=label, linewidth=1, marker="." * (key == "validation"))
                has_parts |= bool(part)
        for step in bad_steps if key in ("loss", "grad_norm") else ():
            axes.axvline(step, color="red", alpha=0.4, linewidth=1)
        for start, stage in stages.items():
            axes.axvline(start - 0.5, color="grey", linestyle=":", linewidth=1)
            axes.text(start - 0.5, 0.02, f" {stage}", transform=axes.get_xaxis_transform(), color="grey", fontsize=8)
        axes.grid(alpha=0.3)
        if has_parts or index == 0:
            axes.legend()
    return figure


def _summary(name: str, records: Records) -> Iterator[str]:
    losses, evaluated = _curves(records, "loss").get(""), {key: _curves(records, key) for key in ("validation", "test")}
    if losses:
        speed = statistics.median(speed for _, speed in _curves(records, "tokens_per_second").get("", [(0, 0)]))
        first, last = losses[0][1], losses[-1][1]
        yield f"{name}: {len(losses)} steps, loss {first:.4f} -> {last:.4f}, median {speed:,.0f} tokens/s"
    elif evaluated["validation"]:
        yield f"{name}: evaluations alone"
    elif any("bad_step" in record for record in records):
        yield f"{name}: bad steps alone"
    else:
        raise ConfigError(f"{name} holds no step with a loss.")
    if seen := _curves(records, "tokens").get(""):
        yield f"{seen[-1][1]:,} tokens seen"
    yield from (f"stage {stage} from step {start}" for start, stage in _stages(records).items())
    yield from _events(records)
    for split, sets in evaluated.items():
        for dataset, points in sets.items():
            yield f"{split} loss on {dataset}: {points[-1][1]:.4f} at step {points[-1][0]}"


def _events(records: Records) -> Iterator[str]:
    for record in records:
        step = record["step"]
        if isinstance(bad := record.get("bad_step"), dict):
            action, first = str(bad.get("action")), bad.get("first_step", step)
            outcome = _OUTCOMES.get(action, action).format(bad.get("checkpoint"))
            cause = _CAUSES.get(str(bad.get("cause")), bad.get("cause"))
            yield f"step {step}: {cause}; {outcome}" + f", with the steps from {first}" * (first != step)
        if isinstance(slow := record.get("slow_rank"), dict):
            yield f"step {step}: rank {slow.get('rank')} on {slow.get('host')} is steadily slow"


def _curves(records: Records, key: str) -> dict[str, list[tuple[int, float]]]:
    """Steps and values: under "" for a plain metric, else under the name of each of its parts."""
    curves: dict[str, list[tuple[int, float]]] = {}
    for record in records:
        found = record.get(key)
        for part, value in found.items() if isinstance(found, dict) else [("", found)]:
            if isinstance(value, int | float) and (key, part) not in _NOT_DRAWN:
                curves.setdefault(part, []).append((record["step"], value))
    return curves


def _stages(records: Records) -> dict[int, str]:
    return {record["stage_start"]: record["stage"] for record in records if "stage_start" in record}
