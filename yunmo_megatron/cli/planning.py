"""`plan`."""

import json
import shlex
from argparse import Namespace
from dataclasses import asdict
from typing import Any

from yunmo_megatron.api import visible_device
from yunmo_megatron.cli.training import recipe_layers
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.dataset import choose_data
from yunmo_megatron.planning.defaults import check_plan, choose_flags, geometry_of
from yunmo_megatron.planning.footprint import estimate
from yunmo_megatron.planning.layout import Layout
from yunmo_megatron.planning.plan import Plan, make_plan
from yunmo_megatron.planning.remedies import remedies
from yunmo_megatron.planning.traffic import traffic_gib
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.registry.patch import Device
from yunmo_megatron.training.display import make_console, patch_table
from yunmo_megatron.training.flags import to_argv
from yunmo_megatron.training.meeting import world_size

PLAN_FORMAT = "yunmo-plan-v1"


def plan(args: Namespace) -> None:
    if args.world_size is not None and args.world_size < 1:
        raise ConfigError(f"--world-size must be at least 1, got {args.world_size}.")

    def world_of(own: Plan) -> int:
        flags = geometry_of(own).args
        return args.world_size or max(world_size(), Layout.of(flags).smallest_world(flags))

    def device() -> Device:
        return visible_device() if args.device is None else "cpu" if args.device == "cpu" else "cuda"

    made = make_plan(recipe_layers(args), device, lambda own: check_plan(own, world_of(own)))
    if made.selection.device == "cpu" and "cpu" not in made.selection:
        made = make_plan(made.layers, lambda: "cuda")
        made.notes.append("This recipe needs a GPU, so the plan is for one. To run on CPU, add --patch cpu.")
    choose_data(made, prepare=False)
    choose_flags(made)
    summary = summarize(made, world_of(made), args.device_memory_gib)
    if args.json:
        print(json.dumps(summary, indent=1))
    else:
        _show(made, summary, args.device_memory_gib)


def summarize(made: Plan, world: int, limit_gib: float) -> dict[str, Any]:
    geometry, footprint = geometry_of(made), estimate(made, world)
    layout = Layout.of(geometry.args)
    return build_manifest(made.selection) | {
        "format": PLAN_FORMAT,
        "device": made.selection.device,
        "reasons": dict(made.selection.reasons),
        "megatron": made.final_flags,
        "parameters": geometry.parameters,
        "layout": {"world": world, "data": world // layout.replica, **asdict(layout)},
        "memory": {"device_gib": footprint.device_gib, **asdict(footprint)},
        "sent_gib_per_step": traffic_gib(made, world),
        "fits": footprint.device_gib <= limit_gib,
        "remedies": [{"add": words, "device_gib": gib} for words, gib in remedies(made, world, limit_gib)],
    }


def _show(made: Plan, summary: dict[str, Any], limit_gib: float) -> None:
    make_console().print(patch_table(made.selection, {}))
    memory, sent = summary["memory"], summary["sent_gib_per_step"]
    lines = [
        *made.notes,
        *(f"{key}: {' '.join(f'{k}={v}' for k, v in summary[key].items())}" for key in ("engine", "model", "layout")),
        *(f"{name}: {' '.join(f'{k}={v}' for k, v in own.items())}" for name, own in summary["patches"].items() if own),
        f"megatron: {shlex.join(to_argv(made.final_flags))}",
        f"\nParameters: {summary['parameters'] / 1e6:,.1f}M",
        f"Estimated memory of the fullest rank: {memory['device_gib']:.1f} GiB on the device ({memory['state_gib']:.1f}"
        f" for weights and optimizer, {memory['activations_gib']:.1f} for activations), and"
        f" {memory['host_gib']:.1f} GiB on the host.",
    ]
    if any(sent.values()):
        parts = ", ".join(f"{kind} {gib:,.2f}" for kind, gib in sent.items() if gib)
        lines.append(f"Estimated GiB that a rank sends in a step: {parts}.")
    if not summary["fits"]:
        lines.append(f"This will not fit in {limit_gib:g} GiB. Add, in this order:")
        lines += [f"  {remedy['add']}  ({remedy['device_gib']:.1f} GiB)" for remedy in summary["remedies"]]
        if all(remedy["device_gib"] > limit_gib for remedy in summary["remedies"]):
            lines.append("  more GPUs (see --world-size), or a shorter --seq-length")
    print("\n".join(lines))
