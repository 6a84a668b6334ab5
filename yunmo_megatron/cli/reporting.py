"""The `report` command: plots of one or more `--metrics` files, with a panel for each metric."""

import math
import statistics
from argparse import Namespace

from matplotlib.figure import Figure

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.training.metrics import read_metrics

_PANELS = {
    "loss": "loss",
    "grad_norm": "gradient norm",
    "lr": "learning rate",
    "tokens_per_second": "tokens/s",
    "mfu": "MFU",
    "peak_memory_gib": "peak memory, GiB",
    "max_logit": "largest attention logit",
    "clipped_heads": "clipped heads",
}


def report(args: Namespace) -> None:
    """Print a summary of each of `args.files`, and draw their curves to the image `args.output`."""
    stems_differ = len({path.stem for path in args.files}) == len(args.files)
    runs = {path.stem if stems_differ else str(path): read_metrics(path) for path in args.files}
    for name, records in runs.items():
        losses = [record["loss"] for record in records if isinstance(record.get("loss"), int | float)]
        if not losses:
            raise ConfigError(f"{name} holds no step with a loss.")
        speed = statistics.median(record.get("tokens_per_second") or 0 for record in records)
        print(f"{name}: {len(records)} steps, loss {losses[0]:.4f} -> {losses[-1]:.4f}, median {speed:,.0f} tokens/s")
    keys = [key for key in _PANELS if any(key in record for records in runs.values() for record in records)]
    rows = math.ceil(len(keys) / 2)
    figure = Figure(figsize=(11, 3 * rows), layout="constrained")
    for index, key in enumerate(keys, 1):
        axes = figure.add_subplot(rows, 2, index, title=_PANELS[key], xlabel="step")
        for name, records in runs.items():
            points = [record for record in records if isinstance(record.get(key), int | float)]
            axes.plot([point["step"] for point in points], [point[key] for point in points], label=name, linewidth=1)
        axes.grid(alpha=0.3)
    figure.axes[0].legend()
    try:
        args.output.parent.mkdir(parents=True, exist_ok=True)
        figure.savefig(args.output, dpi=110)
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot write {args.output}: {error}") from None
    print(f"Wrote {args.output}")
