"""The command `yunmo plan`."""

import json
import shlex
from argparse import Namespace
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from yunmo_megatron.api import visible_device
from yunmo_megatron.cli.training import launch_options, recipe_layers
from yunmo_megatron.description import Device, Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.layers import CannotEstimate
from yunmo_megatron.model.totals import count_mtp_parameters, count_parameters
from yunmo_megatron.planning.dataset import choose_data
from yunmo_megatron.planning.defaults import choose_flags
from yunmo_megatron.planning.flags import to_argv
from yunmo_megatron.planning.footprint import estimate
from yunmo_megatron.planning.grids import advice_on, tensor_splits
from yunmo_megatron.planning.plan import Plan, make_plan
from yunmo_megatron.planning.remedies import remedies
from yunmo_megatron.planning.stage import stages_of
from yunmo_megatron.planning.traffic import between_nodes_gib, traffic_gib
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.training.display import make_console, patch_table
from yunmo_megatron.training.meeting import world_size

PLAN_FORMAT = "yunmo-plan-v1"
_ALWAYS_SENT = {"muonclip": 0.0}
"""The format has this key of `sent_gib_per_step` also when the patch is off."""


def plan(args: Namespace) -> None:
    for flag, count in (("--world-size", args.world_size), ("--gpus-per-node", args.gpus_per_node)):
        if count is not None and count < 1:
            raise ConfigError(f"{flag} must be at least 1, got {count}.")

    def world_of(trial: Plan) -> int:
        return args.world_size or max(world_size(), trial.describe().mesh.world)

    def device() -> Device:
        return visible_device() if args.device is None else "cpu" if args.device == "cpu" else "cuda"

    def check(trial: Plan) -> None:
        if not trial.lacks_a_gpu:
            trial.check(world_of(trial))

    planned = make_plan(recipe_layers(args), device, check)
    if planned.lacks_a_gpu:
        planned = make_plan(planned.layers, lambda: "cuda", check)
        planned.notes.append("This recipe needs a GPU, so the plan is for one. To run on CPU, add --patch cpu.")
    launch_options(args).check(planned.flags)
    choose_data(planned, prepare=False)
    choose_flags(planned)
    world = world_of(planned)
    summary = summarize(planned, world, args.device_memory_gib, args.gpus_per_node)
    if args.json:
        print(json.dumps(summary, indent=1))
    else:
        _show(planned, planned.describe(world), summary, args.device_memory_gib)


def summarize(plan: Plan, world: int, limit_gib: float, gpus_per_node: int = 8) -> dict[str, Any]:
    """The plan as JSON data. A figure that cannot be told is None, and `notes` says why."""
    run, notes = plan.describe(world), list(plan.notes)
    summary = build_manifest(plan.selection) | {
        "format": PLAN_FORMAT,
        "device": run.device,
        "layers": {"transformer_impl": run.backend.name, "reason": run.backend.reason},
        "reasons": dict(plan.selection.reasons),
        "stepped_aside": dict(plan.selection.stepped_aside),
        "megatron": plan.final_flags,
        "layout": {"world": world, "data": run.mesh.data, **run.mesh.sizes},
        **dict.fromkeys(("parameters", "mtp_parameters", "memory", "sent_gib_per_step", "fits")),
        "between_nodes_gib_per_step": None,
        "tensor_splits": [],
        "remedies": [],
        "notes": notes,
    }
    try:
        summary |= {"parameters": count_parameters(run.geometry), "mtp_parameters": count_mtp_parameters(run.geometry)}
        stages = stages_of(run, plan.selection.patches)
    except CannotEstimate as error:
        notes.append(f"The plan cannot tell the {'memory' if summary['parameters'] else 'weights or memory'}: {error}.")
        return summary
    if not run.geometry.vocabulary:
        notes.append("The figures leave out the embeddings, whose size only the tokenizer knows. Give --vocab-size.")
    if run.precision.quantization or run.args.recompute_granularity == "selective" or run.args.recompute_activations:
        notes.append(
            "The memory estimate cannot tell what FP8, FP4 or selective recompute change, and leaves them out."
        )
    footprint, sent = estimate(stages), traffic_gib(stages)
    splits = list(tensor_splits(plan, world, gpus_per_node))
    notes += filter(None, [advice_on(splits, two_dimensional=run.mesh.two_dimensional)])
    return summary | {
        "memory": {"device_gib": footprint.device_gib, **asdict(footprint)},
        "sent_gib_per_step": _ALWAYS_SENT | sent,
        "between_nodes_gib_per_step": between_nodes_gib(stages, gpus_per_node),
        "tensor_splits": [asdict(split) for split in splits],
        "fits": footprint.device_gib <= limit_gib,
        "remedies": [{"add": words, "device_gib": gib} for words, gib in remedies(plan, world, limit_gib)],
    }


def _show(plan: Plan, run: Run, summary: dict[str, Any], limit_gib: float) -> None:
    def pairs(values: dict[str, Any]) -> str:
        return " ".join(f"{key}={value}" for key, value in values.items())

    make_console().print(patch_table(plan.selection, {}, run.backend))
    lines = [
        *summary["notes"],
        *(f"{key}: {pairs(summary[key])}" for key in ("engine", "model", "layout")),
        *(f"{name}: {pairs(options)}" for name, options in summary["patches"].items() if options),
        f"megatron: {shlex.join(to_argv(plan.final_flags))}",
    ]
    if summary["parameters"]:
        mtp = f", and {summary['mtp_parameters'] / 1e6:,.1f}M for multi-token prediction" * (run.geometry.mtp_depth > 0)
        lines.append(f"\nParameters: {summary['parameters'] / 1e6:,.1f}M{mtp}")
    print("\n".join([*lines, *(_estimates(summary, limit_gib) if summary["memory"] else ())]))


def _estimates(summary: dict[str, Any], limit_gib: float) -> Iterator[str]:
    memory, sent = summary["memory"], summary["sent_gib_per_step"]
    yield (
        f"Estimated memory of the fullest rank: {memory['device_gib']:.1f} GiB on the device ({memory['state_gib']:.1f}"
        f" for weights and optimizer, {memory['activations_gib']:.1f} for activations), and"
        f" {memory['host_gib']:.1f} GiB on the host."
    )
    if any(sent.values()):
        parts = ", ".join(f"{kind} {gib:,.2f}" for kind, gib in sent.items() if gib)
        yield f"Estimated GiB that a rank sends in a step: {parts}."
    if any((between := summary["between_nodes_gib_per_step"]).values()):
        parts = ", ".join(
            f"{kind} {sent[kind] - gib:,.2f} and {gib:,.2f}" for kind, gib in between.items() if sent[kind]
        )
        yield f"Of that, inside a node and between nodes: {parts}."
    if not summary["fits"]:
        yield f"This will not fit in {limit_gib:g} GiB. Add, in this order:"
        yield from (f"  {remedy['add']}  ({remedy['device_gib']:.1f} GiB)" for remedy in summary["remedies"])
        if all(remedy["device_gib"] > limit_gib for remedy in summary["remedies"]):
            yield "  more GPUs (see --world-size), or a shorter --seq-length"
