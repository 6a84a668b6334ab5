"""Starting one rank: agree with the others, apply the patches, and hand over to Megatron or a user's script."""

import os
import runpy
import signal
import sys
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from yunmo_megatron.checkpoints.resume import Start, check_resume, choose_start
from yunmo_megatron.config.lengths import parse_lengths
from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.dataset import choose_data
from yunmo_megatron.planning.defaults import choose_flags, require_a_device
from yunmo_megatron.planning.flags import to_argv
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.script import warn_of_unchecked
from yunmo_megatron.registry import Catalog, Handle, Request, install, resolve
from yunmo_megatron.registry.catalog import OUR_DISTRIBUTION
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.registry.optional import hide_broken
from yunmo_megatron.training import hooks
from yunmo_megatron.training.display import Display, patch_table
from yunmo_megatron.training.failures import describe_failure
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.meeting import Meeting, rank, world_size
from yunmo_megatron.training.metrics import MetricsFile

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback

_NODE_LOCAL_FLAGS = ("local-rank", "data-cache-path", "tensorboard-dir", "wandb-save-dir", "wandb-exp-name")


class RunFailed(Exception):
    """The run has failed, and this rank or another has already shown why."""

    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    metrics: Path | None = None
    log_dir: Path | None = None
    verbose: bool = False
    allowed_changes: Sequence[str] = ()
    callbacks: Callable[[Handle], list["Callback"]] = field(default=lambda handle: [])
    """More Megatron callbacks, made once the patches are in force."""
    finish: Callable[[Handle], str] | None = None
    """Runs after training, and gives a last line to show."""


def train(plan: Plan, options: LaunchOptions) -> None:
    require_a_device(plan)
    manifest = build_manifest(plan.selection) | {"tokenizer": choose_data(plan)}
    choose_flags(plan)
    run, start = plan.describe(world_size()), choose_start(plan)
    manifest["layers"] = run.backend.name
    manifest["megatron"] = plan.flags | {"vocab-size": plan.final_flags.get("vocab-size")}
    check_resume(plan, start, manifest, options.allowed_changes)
    shared = manifest | {
        "megatron": {flag: value for flag, value in plan.flags.items() if flag not in _NODE_LOCAL_FLAGS},
        "tokenizer": (manifest["tokenizer"] or {}).get("fingerprint"),
        "checkpoint": start.checkpoint.name if start.checkpoint else None,
    }
    metrics = MetricsFile(options.metrics) if options.metrics and rank() == 0 else None
    with _rank_of_a_job(plan, shared, options, capture=not options.verbose) as (meeting, display):
        sys.argv = ["yunmo", *to_argv(plan.final_flags)]
        _save_on_interrupt(plan, display)
        with _patched(plan, display, run) as (handle, job):
            from yunmo_megatron.training.guard import StepGuard
            from yunmo_megatron.training.monitor import Monitor
            from yunmo_megatron.training.pretrain import configure, pretrain

            lengths = parse_lengths(plan.selection.options.get("rotary-variable-seq", {}).get("lengths", ""))
            config, forward_step = configure(plan, lengths)
            monitor = Monitor(handle, display, metrics, forward_step)
            job.manifest, job.checkpoint = lambda: manifest, start.checkpoint
            job.callbacks = lambda: [StepGuard(start), monitor, *options.callbacks(handle)]
            pretrain(config, forward_step, meeting.store)
            if options.finish:
                display.say(options.finish(handle))


def run_script(plan: Plan, options: LaunchOptions, script: Path, arguments: Sequence[str]) -> None:
    """The script sees the recipe's Megatron flags, then its own arguments. Its output is left alone."""
    if not script.exists():
        raise ConfigError(f"The script {script} does not exist.")
    warn_of_unchecked(plan.selection)
    manifest = build_manifest(plan.selection)
    metrics = MetricsFile(options.metrics) if options.metrics and rank() == 0 else None
    with _rank_of_a_job(plan, manifest, options, capture=False) as (_, display):
        sys.argv = [str(script), *to_argv(plan.flags), *arguments]
        sys.path.insert(0, str(script.resolve().parent))
        with _patched(plan, display) as (handle, job):
            from yunmo_megatron.training.firing import backend_in_use, show_fired
            from yunmo_megatron.training.guard import StepGuard
            from yunmo_megatron.training.monitor import Monitor
            from yunmo_megatron.training.pretrain import flags_of_script

            monitor = Monitor(handle, display, metrics)
            job.manifest = lambda: manifest | {"megatron": flags_of_script(), "tokenizer": None}
            job.callbacks = lambda: [StepGuard(Start()), monitor]
            try:
                runpy.run_path(str(script), run_name="__main__")
            finally:
                if monitor.first is None and isinstance(sys.exception(), SystemExit | None):  # it has its own loop
                    notes = {name: settings.notes for name, settings in handle.settings.items()}
                    display.say(patch_table(plan.selection, notes, backend_in_use(handle)))
                    show_fired(display, handle, lambda report: [report])


@contextmanager
def _patched(plan: Plan, display: Display, run: Run | None = None) -> Iterator[tuple[Handle, Job]]:
    """Apply the plan's patches, and the launcher's hooks, which work from the `Job` that the caller fills in."""
    for warning in hide_broken(module for patch in plan.selection.patches for module in patch.optional_imports):
        display.say(warning, style="yellow")
    catalog, job = Catalog(), Job()
    for patch in hooks.PATCHES:
        catalog.add(patch, OUR_DISTRIBUTION)
    selection = resolve(Request(named=list(catalog.patches)), catalog, lambda: plan.selection.device)
    selection = replace(selection, engine=plan.selection.engine, model=plan.selection.model)
    with install(plan.selection, run) as handle, install(selection, run) as launcher:
        launcher.settings[hooks.PATCHES[0].name].offer(job)
        yield handle, job


@contextmanager
def _rank_of_a_job(
    plan: Plan, manifest: dict[str, Any], options: LaunchOptions, *, capture: bool
) -> Iterator[tuple[Meeting, Display]]:
    _set_environment(plan)
    display, meeting = Display(rank()), Meeting()
    meeting.agree(manifest)
    try:
        if capture:
            name = meeting.store.compare_set("log name", "", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
            display.capture(options.log_dir, name.decode())
        for note in plan.notes:
            display.say(note)
        yield meeting, display
    except KeyboardInterrupt:
        raise
    except BaseException as error:  # torch's CheckpointException is no Exception
        if isinstance(error, SystemExit):
            if not error.code or display.log is None:
                raise
            last_line = display.log.read_text(errors="replace").strip().splitlines()[-1]
            error = ConfigError(f"Megatron stopped: {last_line.partition('error: ')[2] or last_line}")
        if display.log:
            traceback.print_exc()
        message, status = describe_failure(error, plan, rank(), display.log)
        meeting.fail(display.fail, message)
        raise RunFailed(status) from error
    finally:
        display.stop()


def _save_on_interrupt(plan: Plan, display: Display) -> None:
    """The first Ctrl-C does what SIGTERM does, once Megatron listens for that. A second one stops at once."""
    process, asked = os.getpid(), False

    def interrupt(*_: object) -> None:
        nonlocal asked
        if os.getpid() != process:  # a data loader's worker has to outlast the save
            return
        if asked or "save" not in plan.flags or not callable(signal.getsignal(signal.SIGTERM)):
            if rank() == 0:
                display.fail("Interrupted, without saving.")
            raise KeyboardInterrupt
        asked = True
        signal.raise_signal(signal.SIGTERM)

    signal.signal(signal.SIGINT, interrupt)


def _set_environment(plan: Plan) -> None:
    """What has to be there before CUDA starts. A value that the user set stays."""
    if plan.selection.device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    # Megatron's tensor parallelism relies on kernels starting in order; its FSDP forbids that.
    fsdp = any(flag in plan.flags or f"--{flag}" in sys.argv for flag in ("use-megatron-fsdp", "use-torch-fsdp2"))
    if world_size() > 1 and not fsdp:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")
