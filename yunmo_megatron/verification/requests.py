"""What to verify: from recipes and options to the set-ups that will run. All that can be refused early is, here."""

import os
import shlex
from argparse import ArgumentError, ArgumentParser, Namespace
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from yunmo_megatron.api import visible_device
from yunmo_megatron.config.recipe import Recipe, command_line_recipe, load_recipe
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.layers import CannotEstimate
from yunmo_megatron.model.totals import count_parameters
from yunmo_megatron.planning.plan import make_plan
from yunmo_megatron.registry import Catalog, Patch
from yunmo_megatron.verification.adjusting import STARTING_FLAGS, adjusted
from yunmo_megatron.verification.documents import on_random_documents
from yunmo_megatron.verification.plain import plain_model
from yunmo_megatron.verification.setups import Script, Setup
from yunmo_megatron.verification.shrinking import shrunk

_BYTE_VOCABULARY = 257


@dataclass(frozen=True)
class Against:
    """How the job becomes the reference, in place of the plain model."""

    layers: Sequence[Recipe]
    """Laid over the job's."""
    script: Script | None

    @classmethod
    def of(cls, flags: str, script: Script | None) -> "Against":
        """`flags` are those of `recipes_of`; and `--script FILE` or `--no-script`, in place of the job's `script`."""
        parser = _parser()
        choice = parser.add_mutually_exclusive_group()
        choice.add_argument("--script", type=Path)
        choice.add_argument("--no-script", action="store_true")
        args, layers = _read(parser, flags)
        if args.script:
            script = Script(args.script, script.arguments if script else ())
        return cls(layers, None if args.no_script else script)


@dataclass(frozen=True, kw_only=True)
class Request:
    layers: Sequence[Recipe]
    """The job: recipes, and the command line last."""
    against: Against | None = None
    world: int | None = None
    """The job's ranks; None for the fewest that its layout needs."""
    steps: int = 2
    shrink: bool = False
    blame: bool = False
    script: Script | None = None
    extra_patches: tuple[Patch, ...] = ()
    allowed_changes: Sequence[str] = ()
    stall_seconds: float | None = None


@dataclass(frozen=True)
class Sides:
    job: Setup
    against: Setup | None
    notes: list[str]


def recipes_of(flags: str) -> list[Recipe]:
    """The layers that `--recipe`, `--patch`, `--no-patch`, `--set` and Megatron's flags make, given as one string."""
    return _read(_parser(), flags)[1]


def _parser() -> ArgumentParser:
    parser = ArgumentParser(add_help=False, allow_abbrev=False, exit_on_error=False)
    parser.add_argument("--recipe")
    for flag in ("--patch", "--no-patch", "--set"):
        parser.add_argument(flag, action="append", default=[])
    return parser


def _read(parser: ArgumentParser, flags: str) -> tuple[Namespace, list[Recipe]]:
    try:
        args, others = parser.parse_known_args(shlex.split(flags))
    except (ArgumentError, ValueError) as error:
        raise ConfigError(f"Cannot read the flags '{flags}': {error}.") from None
    typed = command_line_recipe(args.patch, args.no_patch, args.set, others)
    return args, [*(load_recipe(args.recipe) if args.recipe else []), typed]


def sides_of(request: Request) -> Sides:
    """Raises `ConfigError` if either side cannot run."""
    if request.steps < 2:
        raise ConfigError("--steps must be at least 2: overlapped reductions and gathers begin with the second step.")
    for script in (request.script, request.against.script if request.against else None):
        if script and not script.path.is_file():
            raise ConfigError(f"The script {script.path} does not exist.")
    job, notes = _prepared(request, request.layers, request.world)
    _check_memory(job, request.steps)
    plain_model(job)
    if request.against is None:
        return Sides(job, None, notes)
    against = _against(request, job)
    if against == job:
        raise ConfigError("--against changes nothing about the job. Give it the flags in which the reference differs.")
    return Sides(job, against, notes)


def _prepared(request: Request, layers: Sequence[Recipe], world: int | None) -> tuple[Setup, list[str]]:
    catalog, script = Catalog.installed(request.extra_patches), request.script
    plan = make_plan(layers, visible_device, own_script=script is not None, catalog=catalog)
    job, notes = Setup.of(plan, world, script, request.extra_patches), list(plan.notes)
    if request.shrink:
        if "load" in job.flags or "pretrained-checkpoint" in job.flags:
            notes.append("No checkpoint fits the shrunk model, so it starts from fresh weights.")
        job, cuts = shrunk(job.with_flags(dict.fromkeys(("save", *STARTING_FLAGS))), world)
        notes += cuts
    elif world not in (None, job.world):
        plan.check(world)  # it says why the layout does not fit these ranks
    elif not (plan.has_data_source or script or "tokenizer-model" in job.flags) and "seq-length" in job.flags:
        job = on_random_documents(job, job.flags.get("vocab-size", _BYTE_VOCABULARY))
        notes.append("No data flag: both sides read random tokens, in documents of random lengths.")
    job.plan()
    job, changes = adjusted(job, request.steps)
    job.plan()
    return job, notes + changes


def _against(request: Request, job: Setup) -> Setup:
    """The job as it will run, with the flags of `--against` laid over it. It has the job's data-parallel ranks."""
    assert request.against is not None
    layers, script = [job.recipe(), *request.against.layers], request.against.script
    plan = make_plan(layers, lambda: job.device, own_script=script is not None, catalog=job.catalog)
    against = replace(Setup.of(plan, None, script, job.extra_patches), replicas=job.replicas)
    if shaping := [flag for flag in ("seq-length", "global-batch-size") if against.flags[flag] != job.flags[flag]]:
        raise ConfigError(f"--against may not change --{shaping[0]}: both sides must read the same batches.")
    against = adjusted(against.with_flags(dict.fromkeys(("save", *STARTING_FLAGS))), request.steps)[0]
    against.plan()
    return against


def _check_memory(job: Setup, steps: int) -> None:
    """Four recordings are held at once, and two plain models that each have the job's."""
    geometry, flags = job.run.geometry, job.flags
    try:
        weights = count_parameters(geometry)
    except CannotEstimate:
        return
    tokens = flags["global-batch-size"] * flags["seq-length"]
    recording = 4 * steps * (3 * weights + tokens * geometry.hidden * len(geometry.layers))
    needed, present = 6 * recording + 2 * 32 * weights, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if needed > present:
        raise ConfigError(
            f"Comparing {weights:,} weights and the activations of {tokens:,} tokens a step takes about "
            f"{needed / 2**30:,.0f} GiB of host memory, and there are {present / 2**30:,.0f}. Add --shrink, or lower "
            "--global-batch-size."
        )
