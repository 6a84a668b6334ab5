"""Connecting all that watches and guards a run to Megatron's callbacks and to the launcher's hooks."""

from megatron.training.callbacks import Callback

from yunmo_megatron.checkpoints.lock import FolderLock
from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.description import Run
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.registry import Handle
from yunmo_megatron.training.audit import Audit
from yunmo_megatron.training.batches import ForwardStep
from yunmo_megatron.training.guard import StepGuard
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.monitor import Monitor
from yunmo_megatron.training.progress import Progress
from yunmo_megatron.training.rank import Rank
from yunmo_megatron.training.stalls import StallWatch
from yunmo_megatron.training.starting import Manifest


class Supervision:
    """Making one connects what needs no flags, which also serves a script that never has Megatron validate any.

    Args:
        counter: `train`'s forward step, which counts the tokens.
    """

    def __init__(self, rank: Rank, handle: Handle, job: Job, counter: ForwardStep | None = None) -> None:
        self.rank, self.job, options, display = rank, job, rank.options, rank.display
        self.progress = progress = Progress(display.say)
        self.monitor = monitor = Monitor(handle, display, rank.metrics, progress, counter, options.show_validation)
        self.guard, self.audits = StepGuard(Start()), list[Callback]()
        stalls = StallWatch(options.stall_seconds, rank.meeting.store, display.fail)
        rank.held.callback(stalls.ended.set)
        rank.held.callback(monitor.recorder.flush)  # an error in an evaluation does not lose the step's record
        job.progress, job.say, job.on_stop = progress, display.say, monitor.on_stop
        job.on_evaluated, job.on_routed = monitor.on_evaluated, monitor.count_routes
        job.on_skip.append(monitor.on_skip)
        job.after_step.append(lambda step: monitor.recorder.flush())
        job.before_save.append(progress.before_save)
        job.callbacks = lambda: [self.guard, *self.audits, progress, monitor, stalls, *options.callbacks(handle)]

    def begin(self, plan: Plan, run: Run, start: Start, manifest: Manifest, lock: FolderLock | None) -> None:
        """Connect the rest, once the ranks have agreed on the flags and on where to start."""
        job = self.job
        job.checkpoint, job.manifest, self.guard.start = start.checkpoint, lambda: manifest, start
        self.progress.start_from(plan, start)
        if (interval := self.rank.options.audit_interval) is not None:
            self._add_audit(run, interval)
        if lock:
            job.before_save.append(lambda step: lock.require_held())

    def _add_audit(self, run: Run, interval: int) -> None:
        job = self.job
        if sharding := run.weight_sharding_flags:
            job.say(f"Under --{sharding[0]} no rank holds a whole weight, so the audit compares batches alone.")
        audit = Audit(interval, run.device, whole_weights=not sharding)
        job.on_batch = audit.record
        job.after_step.append(audit.after_step)
        job.on_skip.append(lambda step: audit.ledger.clear())  # also iterators that no step reads have moved
        job.before_save.append(audit.check_weights)
        self.audits.append(audit)
