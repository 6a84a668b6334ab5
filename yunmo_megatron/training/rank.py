"""One rank's frame, under `train` and `run` alike: meet the others, apply the patches, and end with one message."""

import traceback
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace

from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError, RankMismatchError
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.registry import Catalog, Handle, Request, install, resolve
from yunmo_megatron.registry.catalog import OUR_DISTRIBUTION
from yunmo_megatron.registry.optional import hide_broken
from yunmo_megatron.training import hooks
from yunmo_megatron.training.display import Display
from yunmo_megatron.training.failures import describe_failure
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.meeting import Meeting, rank
from yunmo_megatron.training.metrics import MetricsFile
from yunmo_megatron.training.options import LaunchOptions


class RunFailed(Exception):
    """The run has failed, and this rank or another has already shown why."""

    def __init__(self, exit_status: int) -> None:
        self.exit_status = exit_status


@dataclass(frozen=True)
class Rank:
    options: LaunchOptions
    meeting: Meeting
    display: Display
    metrics: MetricsFile | None
    """On rank 0 alone."""
    held: ExitStack
    """Closes when the run ends, before a failure is shown."""


@contextmanager
def rank_of_a_job(plan: Plan, options: LaunchOptions) -> Iterator[Rank]:
    """Meet the other ranks, and turn whatever ends the job into one message."""
    metrics = MetricsFile(options.metrics) if options.metrics and rank() == 0 else None
    display, meeting = Display(rank(), notes_to_stderr=options.notes_to_stderr), Meeting()
    try:
        with ExitStack() as held:
            meeting.agree({"bad steps": asdict(options.bad_steps), "audit interval": options.audit_interval})
            yield Rank(options, meeting, display, metrics, held)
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


@contextmanager
def patched(plan: Plan, display: Display, run: Run | None = None) -> Iterator[tuple[Handle, Job]]:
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
