"""The `eval` command: the loss and the perplexity of a checkpoint on each of some datasets."""

import json
import math
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TextIO

from rich.table import Table

from yunmo_megatron.api import visible_device
from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.cli.training import launch_options, status_of, training_plan
from yunmo_megatron.config.files import cache_directory
from yunmo_megatron.config.recipe import Recipe, command_line_recipe, last_value, load_recipe
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.flags import normalize
from yunmo_megatron.planning.plan import Plan, manifest_of_recipe
from yunmo_megatron.registry import Catalog
from yunmo_megatron.training import launch
from yunmo_megatron.training.display import make_console
from yunmo_megatron.training.evaluation_recipe import evaluation_recipe
from yunmo_megatron.training.meeting import world_size
from yunmo_megatron.training.validation_sets import SetLoss

EVAL_FORMAT = "yunmo-eval-v1"
_NOT_FOR_EVAL = "save", "load", "ckpt-step", "pretrained-checkpoint", "train-data-path", "valid-data-path"


def eval(args: Namespace) -> int:
    """Evaluate `args.checkpoint`, and print the results on rank 0."""
    typed = command_line_recipe(args.patch, args.no_patch, args.set, args.flags)
    if args.json and args.verbose:
        raise ConfigError("--verbose would mix Megatron's output into that of --json. Drop one of the two.")
    if wrong := [f"--{flag}" for flag in _NOT_FOR_EVAL if flag in typed.megatron]:
        raise ConfigError(f"`yunmo eval` reads CHECKPOINT and --data-path, and saves nothing. Drop {', '.join(wrong)}.")
    if not any(flag in typed.megatron for flag in ("data-path", "data-args-path")):
        raise ConfigError("Name the datasets with --data-path PREFIX..., after CHECKPOINT. `yunmo prepare` makes one.")
    if (batches := normalize("eval-iters", last_value([typed], "eval-iters"))) is not None and batches < 1:
        raise ConfigError(f"--eval-iters {batches} would read nothing. To read each dataset whole, drop the flag.")
    checkpoint = _find(args.checkpoint)
    plan = _plan(checkpoint, args.recipe, typed)
    show = partial(_show_json if args.json else _show_table, checkpoint, plan)
    options = replace(launch_options(args), show_validation=show, notes_to_stderr=args.json)
    if options.log_dir is None and Path.cwd().is_relative_to(checkpoint.parent):
        options = replace(options, log_dir=cache_directory() / "logs")
    return status_of(lambda: launch.train(plan, options))


def _find(given: Path) -> Path:
    path = given.resolve()
    is_one_step = any((path / name).exists() for name in (".metadata", checkpoints.MANIFEST))
    checkpoint = path if is_one_step else checkpoints.latest_checkpoint(path)
    if checkpoint is None:
        raise ConfigError(f"{given} holds no checkpoint. Name a folder that --save or import-hf wrote.")
    if not (checkpoint.name == "release" or checkpoint.name.removeprefix("iter_").isdigit()):
        raise ConfigError(f"Megatron loads a checkpoint only under its own name. Rename {given} to iter_0000001.")
    return checkpoint


def _plan(checkpoint: Path, recipe: str | None, typed: Recipe) -> Plan:
    manifest = checkpoints.read_manifest(checkpoint, check_files=False)
    if manifest is None:
        if recipe is None:
            raise ConfigError(f"{checkpoint} has no manifest to say what model it is. Describe it with --recipe.")
        manifest = manifest_of_recipe(recipe)
        if tokenizer := last_value(load_recipe(recipe), "tokenizer-model"):
            manifest["megatron"]["tokenizer-model"] = tokenizer
    elif recipe is not None:
        raise ConfigError(f"{checkpoint} has a manifest, which says what model it is. Drop --recipe.")
    base = evaluation_recipe(checkpoint, manifest, typed, visible_device())
    dropped = {name for name, switch in typed.switches.items() if switch == "off" and name in manifest["patches"]}
    dropped -= Catalog.installed().patches.keys()  # a patch that is not installed needs no switching off
    switches = {name: switch for name, switch in typed.switches.items() if name not in dropped}
    plan = training_plan([base, replace(typed, switches=switches)])
    mesh = plan.describe(world_size()).mesh
    plan.default("global-batch-size", plan.flags["micro-batch-size"] * mesh.data * mesh.pipeline)
    return plan


def _show_json(checkpoint: Path, plan: Plan, results: Sequence[SetLoss], output: TextIO) -> None:
    summary = {
        "format": EVAL_FORMAT,
        "checkpoint": str(checkpoint),
        "step": checkpoints.step_of(checkpoint),
        "seq_length": plan.flags["seq-length"],
        "precision": plan.describe(world_size()).precision.dtype,
        "datasets": {
            found.name: {"loss": _finite(found.loss), "perplexity": _finite(found.perplexity), "tokens": found.tokens}
            for found in results
        },
    }
    print(json.dumps(summary, indent=1), file=output, flush=True)


def _show_table(checkpoint: Path, plan: Plan, results: Sequence[SetLoss], output: TextIO) -> None:
    table, console = Table("dataset", "loss", "perplexity", "tokens"), make_console(output)
    for found in results:
        table.add_row(found.name, f"{found.loss:.6f}", f"{found.perplexity:,.3f}", f"{found.tokens:,}")
    precision, length = plan.describe(world_size()).precision.dtype, plan.flags["seq-length"]
    console.print(f"{checkpoint}, in {precision}, in samples of {length:,} tokens:", soft_wrap=True)
    console.print(table)


def _finite(value: float) -> float | None:
    """JSON has no NaN and no infinity."""
    return value if math.isfinite(value) else None
