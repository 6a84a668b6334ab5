"""The commands `yunmo train`, `run` and `tune`."""

import math
import os
from argparse import Namespace
from collections.abc import Callable
from dataclasses import replace

from yunmo_megatron.api import visible_device
from yunmo_megatron.config.recipe import Recipe, command_line_recipe, load_recipe
from yunmo_megatron.config.stages import check_stage
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.options import own_flags
from yunmo_megatron.planning.plan import Plan, make_plan
from yunmo_megatron.planning.script import plan_before_script
from yunmo_megatron.registry import Catalog
from yunmo_megatron.training import launch
from yunmo_megatron.training.meeting import world_size
from yunmo_megatron.training.options import BadStepPolicy
from yunmo_megatron.training.tuning import keep_tuned


def recipe_layers(args: Namespace) -> list[Recipe]:
    typed = command_line_recipe(args.patch, args.no_patch, args.set, args.flags)
    layers = [*(load_recipe(args.recipe) if args.recipe else []), typed]
    if args.command != "run":  # a script's own flags are still to come
        check_stage(layers)
    return layers


def prefer_expandable_segments(layers: list[Recipe]) -> None:
    """Long sequences fragment the default allocator. torch reads this setting as it is imported."""
    graphs = any("cuda-graph-impl" in layer.megatron for layer in layers)
    if not graphs and "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def training_plan(layers: list[Recipe]) -> Plan:
    prefer_expandable_segments(layers)
    return make_plan(layers, visible_device, lambda plan: plan.check(world_size()))


def launch_options(args: Namespace) -> launch.LaunchOptions:
    allowed = [name.strip() for names in args.allow_change for name in names.split(",")]
    if args.audit_interval is not None and args.audit_interval < 1:
        raise ConfigError("--audit-interval must be at least 1. To switch the audit off, use --no-audit.")
    if args.stall_seconds is not None and not 0 < args.stall_seconds < math.inf:
        raise ConfigError(f"--stall-seconds must be a positive number, got {args.stall_seconds}.")
    if args.keep_checkpoints is not None and args.keep_checkpoints < 1:
        raise ConfigError("--keep-checkpoints must be at least 1. To keep them all, drop it.")
    return launch.LaunchOptions(
        bad_steps=_bad_step_policy(args),
        keep_checkpoints=args.keep_checkpoints,
        stall_seconds=args.stall_seconds,
        metrics=args.metrics,
        log_dir=args.log_dir,
        verbose=args.verbose,
        allowed_changes=allowed,
        audit_interval=None if args.no_audit else args.audit_interval or launch.AUDIT_INTERVAL,
    )


def _bad_step_policy(args: Namespace) -> BadStepPolicy:
    if args.max_bad_steps is not None and (args.max_bad_steps < 1 or args.on_bad_step not in ("skip", "rollback")):
        raise ConfigError("--max-bad-steps must be at least 1, and needs --on-bad-step skip or rollback.")
    if args.rollback_steps is not None and (args.rollback_steps < 0 or args.on_bad_step != "rollback"):
        raise ConfigError("--rollback-steps must be at least 0, and needs --on-bad-step rollback.")
    if args.spike_sigmas is not None and not args.spike_sigmas > 0:
        raise ConfigError(f"--spike-sigmas must be above 0, got {args.spike_sigmas}. With inf, nothing is a spike.")
    given = {
        "most_in_a_row": args.max_bad_steps,
        "spike_sigmas": args.spike_sigmas,
        "rollback_steps": args.rollback_steps,
    }
    return BadStepPolicy(action=args.on_bad_step, **{key: value for key, value in given.items() if value is not None})


def train(args: Namespace) -> int:
    return status_of(lambda: launch.train(training_plan(recipe_layers(args)), launch_options(args)))


def run(args: Namespace) -> int:
    """Flags that only a patch knows are taken out of the script's arguments, since its parser would refuse them."""
    takes_a_value = {f"--{flag}": flag != patch.flag for patch in Catalog.installed() for flag in own_flags(patch)}
    arguments, words = [], iter(args.arguments)
    for word in words:
        if word.partition("=")[0] in takes_a_value:
            args.flags += [word, next(words, "")] if takes_a_value.get(word) else [word]
        else:
            arguments.append(word)
    plan = plan_before_script(recipe_layers(args), arguments, visible_device)
    return status_of(lambda: launch.run_script(plan, launch_options(args), args.script, arguments))


def tune(args: Namespace) -> int:
    one_step = {"exit-interval": 1, "save": None, "load": None}
    tuning = Recipe(
        megatron=one_step,
        switches={"kernel-presets": "on"},
        options={"kernel-presets": {"retune": not args.missing_only}},
    )
    if world_size() > 1:
        raise ConfigError(
            "`yunmo tune` runs as one rank. Give it a recipe that fits one GPU, with the same head widths."
        )
    options = replace(launch_options(args), finish=lambda handle: keep_tuned(handle, args.output))
    return status_of(lambda: launch.train(training_plan([*recipe_layers(args), tuning]), options))


def status_of(job: Callable[[], None]) -> int:
    try:
        job()
    except launch.RunFailed as failure:
        return failure.exit_status
    except SystemExit as stop:  # how a script ends at --exit-interval
        if stop.code:
            raise
    return 0
