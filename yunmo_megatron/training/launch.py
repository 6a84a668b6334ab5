"""Starting one rank: agree with the others, apply the patches, and hand over to Megatron or a user's script."""

import os
import runpy
import signal
import sys
import time
import traceback
from argparse import Namespace
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, TextIO

from yunmo_megatron.checkpoints.lock import FolderLock
from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.config.lengths import parse_lengths
from yunmo_megatron.config.stages import check_stage
from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError, RankMismatchError
from yunmo_megatron.planning.dataset import choose_data
from yunmo_megatron.planning.defaults import choose_flags, require_a_device
from yunmo_megatron.planning.flags import set_flags, to_argv
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.script import flags_of_script, plan_of_script, warn_of_unchecked
from yunmo_megatron.registry import Catalog, Handle, Request, install, resolve
from yunmo_megatron.registry.catalog import OUR_DISTRIBUTION
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.registry.optional import hide_broken
from yunmo_megatron.training import hooks
from yunmo_megatron.training.display import Display, patch_table
from yunmo_megatron.training.environment import set_cuda_environment
from yunmo_megatron.training.failures import describe_failure
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.meeting import Meeting, rank, world_size
from yunmo_megatron.training.metrics import MetricsFile
from yunmo_megatron.training.signals import announce_sigterm
from yunmo_megatron.training.starting import agree_on_start, manifest_of, take_folder
from yunmo_megatron.training.validation_sets import SetLoss

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback

    from yunmo_megatron.training.monitor import Monitor

AUDIT_INTERVAL = 100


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
    audit_interval: int | None = AUDIT_INTERVAL
    """Steps between comparisons of the weights' copies; None switches the whole audit off."""
    stall_seconds: float | None = None
    callbacks: Callable[[Handle], list["Callback"]] = field(default=lambda handle: [])
    """More Megatron callbacks, made once the patches are in force."""
    finish: Callable[[Handle], str] | None = None
    """Runs after training, and gives a last line to show."""
    show_validation: Callable[[Sequence[SetLoss], TextIO], None] | None = None
    """Writes the validation losses to standard output, in place of a line for each."""
    notes_to_stderr: bool = False


def train(plan: Plan, options: LaunchOptions) -> None:
    require_a_device(plan)
    tokenizer = choose_data(plan)
    choose_flags(plan)
    run = plan.describe(world_size())
    manifest = manifest_of(plan, tokenizer, "train") | {"layers": run.backend.name}
    metrics = MetricsFile(options.metrics) if options.metrics and rank() == 0 else None
    set_cuda_environment(plan.flags, run.device, layout_is_known=True)
    with _rank_of_a_job(plan, options) as (meeting, display), ExitStack() as held:
        lock = take_folder(plan, meeting, held)
        start = agree_on_start(plan, [manifest], options.allowed_changes, meeting)
        if not options.verbose:
            name = meeting.from_rank_zero("log name", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
            display.capture(options.log_dir, name)
        for note in plan.notes:
            display.say(note)
        sys.argv = ["yunmo", *to_argv(plan.final_flags)]
        _save_on_interrupt(plan, display)
        if rank() == 0 and "exit-signal-handler" not in plan.final_flags:
            held.enter_context(announce_sigterm(lambda: display.fail("Stopped by SIGTERM, without saving.")))
        with _patched(plan, display, run) as (handle, job):
            from yunmo_megatron.training.monitor import Monitor
            from yunmo_megatron.training.pretrain import configure, pretrain
            from yunmo_megatron.training.progress import Progress

            lengths = parse_lengths(plan.selection.options.get("rotary-variable-seq", {}).get("lengths", ""))
            config, forward_step = configure(plan, lengths)
            monitor = Monitor(handle, display, metrics, Progress(display.say), forward_step, options.show_validation)
            monitor.progress.start_from(plan, start)
            watchers = _watch(job, monitor, held, meeting, options)
            guards = _guard(job, run, start, lock, options, display)
            job.manifest, job.callbacks = lambda: manifest, lambda: [*guards, *watchers, *options.callbacks(handle)]
            pretrain(config, forward_step, meeting.store)
            if options.finish:
                display.say(options.finish(handle))


def run_script(plan: Plan, options: LaunchOptions, script: Path, arguments: Sequence[str]) -> None:
    """The script sees the recipe's Megatron flags, then its own arguments. Its output is left alone."""
    if not script.exists():
        raise ConfigError(f"The script {script} does not exist.")
    warn_of_unchecked(plan.selection)
    metrics = MetricsFile(options.metrics) if options.metrics and rank() == 0 else None
    typed = plan.flags | flags_of_script(arguments)
    layout_is_known = world_size() == 1 or "tensor-model-parallel-size" in typed
    set_cuda_environment(typed, plan.selection.device, layout_is_known=layout_is_known)
    with _rank_of_a_job(plan, options) as (meeting, display), ExitStack() as held:
        meeting.agree(build_manifest(plan.selection))
        sys.argv = [str(script), *to_argv(plan.flags), *arguments]
        sys.path.insert(0, str(script.resolve().parent))
        with _patched(plan, display) as (handle, job):
            from yunmo_megatron.training.firing import backend_in_use, show_fired
            from yunmo_megatron.training.guard import StepGuard
            from yunmo_megatron.training.monitor import Monitor
            from yunmo_megatron.training.progress import Progress

            def as_typed() -> dict[str, Any]:
                return build_manifest(plan.selection) | {"megatron": flags_of_script(), "tokenizer": None}

            def begin(args: Namespace) -> None:
                """The script's flags are known only once it has parsed them. From there it starts as `train` does."""
                whole, job.on_flags = plan_of_script(plan, args), lambda args: set_flags(args, whole.chosen)
                check_stage(whole.layers)
                run, lock = whole.describe(world_size()), take_folder(whole, meeting, held)
                manifest = manifest_of(whole, None, "run") | {"layers": run.backend.name}
                start = agree_on_start(whole, [manifest, as_typed()], options.allowed_changes, meeting)
                set_flags(args, whole.chosen)
                monitor.progress.start_from(whole, start)
                for note in whole.notes:
                    display.say(note)
                guards = _guard(job, run, start, lock, options, display)
                job.manifest, job.callbacks = lambda: manifest, lambda: [*guards, *watchers]

            monitor = Monitor(handle, display, metrics, Progress(display.say))
            watchers = _watch(job, monitor, held, meeting, options)
            job.on_flags, job.manifest, job.callbacks = begin, as_typed, lambda: [StepGuard(Start()), *watchers]
            try:
                runpy.run_path(str(script), run_name="__main__")
            finally:
                if not (monitor.first or monitor.shown) and isinstance(
                    sys.exception(), SystemExit | None
                ):  # it has its own loop
                    notes = {name: settings.notes for name, settings in handle.settings.items()}
                    display.say(patch_table(plan.selection, notes, backend_in_use(handle)))
                    show_fired(display, handle, lambda report: [report])


def _watch(job: Job, monitor: "Monitor", held: ExitStack, meeting: Meeting, options: LaunchOptions) -> list["Callback"]:
    """Connect the monitor to the launcher's hooks, and return the Megatron callbacks that watch the run."""
    from yunmo_megatron.training.stalls import StallWatch

    stalls = StallWatch(options.stall_seconds, meeting.store, monitor.display.fail)
    held.callback(stalls.ended.set)
    job.progress, job.say, job.on_stop = monitor.progress, monitor.display.say, monitor.on_stop
    job.on_evaluated, job.on_routed = monitor.on_evaluated, monitor.count_routes
    job.on_skip.append(monitor.on_skip)
    job.after_step.append(lambda step: monitor.recorder.flush())
    job.before_save.append(monitor.progress.before_save)
    held.callback(monitor.recorder.flush)  # an error in an evaluation does not lose the step's record
    return [monitor.progress, monitor, stalls]


def _guard(
    job: Job, run: Run, start: Start, lock: FolderLock | None, options: LaunchOptions, display: Display
) -> list["Callback"]:
    """Connect the checks on a running job to the launcher's hooks, and return those that are Megatron callbacks."""
    from yunmo_megatron.training.audit import Audit
    from yunmo_megatron.training.guard import StepGuard

    callbacks: list[Callback] = [StepGuard(start)]
    job.checkpoint = start.checkpoint
    if options.audit_interval is not None:
        if sharding := run.weight_sharding_flags:
            display.say(f"Under --{sharding[0]} no rank holds a whole weight, so the audit compares batches alone.")
        audit = Audit(options.audit_interval, run.device, whole_weights=not sharding)
        job.on_batch = audit.record
        job.after_step.append(audit.after_step)
        job.on_skip.append(lambda step: audit.ledger.clear())  # also iterators that no step reads have moved
        job.before_save.append(audit.check_weights)
        callbacks.append(audit)
    if lock:
        job.before_save.append(lambda step: lock.require_held())
    return callbacks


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
def _rank_of_a_job(plan: Plan, options: LaunchOptions) -> Iterator[tuple[Meeting, Display]]:
    """Meet the other ranks, and turn whatever ends the job into one message."""
    display, meeting = Display(rank(), notes_to_stderr=options.notes_to_stderr), Meeting()
    try:
        yield meeting, display
    except (KeyboardInterrupt, RankMismatchError):  # every node shows a mismatch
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
