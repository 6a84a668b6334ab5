"""A rehearsal's summary in the terminal: first what was measured, then what is projected."""

from typing import Any

from rich.filesize import decimal
from rich.table import Table

from yunmo_megatron.training.display import make_console

_STATE = "weights", "gradients", "optimizer"


def show(summary: dict[str, Any]) -> None:
    console, ranks, job, network = make_console(), summary["ranks"], summary["projected"], summary["network"]
    lengths = ", ".join(str(step["micro_batches"]) for step in ranks[0]["measured"]["steps"])
    console.print(f"Measured on {summary['device_name']}, in steps of {lengths} micro-batches. Memory is in GiB.")
    console.print(_measured(ranks, on_gpu=summary["device"] == "cuda"))
    console.print(
        f"\nProjected for a whole step of {summary['micro_batches']} micro-batches, at "
        f"{network['intra_node_bandwidth']:g} GB/s within a node of {network['gpus_per_node']}, "
        f"{network['inter_node_bandwidth']:g} GB/s between nodes, and {network['latency_us']:g} us a call:",
        soft_wrap=True,
    )
    if (collectives := _collectives(ranks)).row_count:
        console.print(collectives)
    if job is None:
        print("The step time cannot be projected, since a stage failed.")
        return
    print(
        f"Projected step time: {job['step_seconds']:.3g} s, or {job['tokens_per_second']:,.0f} tokens/s. If all "
        f"communication overlapped with compute: {job['overlapped_step_seconds']:.3g} s."
    )
    if len(ranks) < summary["layout"]["pipeline"]:
        print("This takes the other pipeline stages to be no slower. Without --rank, each is rehearsed.")


def _measured(ranks: list[dict[str, Any]], *, on_gpu: bool) -> Table:
    peaks = ["peak", "(`plan`'s estimate)"] if on_gpu else ["peak of the process"]
    table = Table("rank", "stage", *_STATE, *peaks, "ms a micro-batch", "ms an update")
    for own in ranks:
        measured = own["measured"]
        sizes = [f"{gib:.2f}" for gib in (*(measured["state_gib"][key] for key in _STATE), measured["peak_memory_gib"])]
        if on_gpu:
            sizes.append(f"({own['planned']['device_gib']:.2f})" if own["planned"] else "")
        times = (f"{1e3 * measured[key]:,.1f}" for key in ("micro_batch_seconds", "update_seconds"))
        table.add_row(str(own["rank"]), str(own["stage"]), *sizes, *times)
    return table


def _collectives(ranks: list[dict[str, Any]]) -> Table:
    table = Table("rank", "operation", "group", "ranks", "calls", "bytes", "sent", "seconds")
    for own in ranks:
        for row in own["projected"]["collectives"]:
            group = row["group"] + ("" if row["peer"] is None else f", with rank {row['peer']}")
            sizes = f"{row['ranks']}", f"{row['calls']:,}", decimal(row["bytes"]), decimal(row["sent_bytes"])
            table.add_row(str(own["rank"]), row["operation"], group, *sizes, f"{row['seconds']:.3f}")
        table.add_section()
    return table
