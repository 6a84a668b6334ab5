"""Connecting all that watches and guards a run to Megatron's callbacks and to the launcher's hooks."""

from pathlib import Path

from megatron.training.callbacks import Callback

from yunmo_megatron.checkpoints.lock import FolderLock
from yunmo_megatron.checkpoints.origin import Origin
from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.description import Run
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.registry import Handle
from yunmo_megatron.training.audit import Audit
from yunmo_megatron.training.bad_steps import BadSteps
from yunmo_megatron.training.batches import ForwardStep
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.monitor import Monitor
from yunmo_megatron.training.new_tokens import NewTokens
from yunmo_megatron.training.progress import Progress
from yunmo_megatron.training.rank import Rank
from yunmo_megatron.training.saved import SavedCheckpoints
from yunmo_megatron.training.slow_ranks import SlowRankWatch
from yunmo_megatron.training.stalls import StallWatch
from yunmo_megatron.training.starting import Manifest


class Supervision:
    """Making one connects what needs no flags, which also serves a script that never has Megatron validate any.

    Args:
        counter: `train`'s forward step, which counts the tokens.
    """

    def __init__(self, rank: Rank, handle: Handle, job: Job, counter: ForwardStep | None = None) -> None:
        self.rank, self.job, options, display = rank, job, rank.options, rank.display
        device, policy = handle.selection.device, options.bad_steps
        self.saved = saved = SavedCheckpoints(options.keep_checkpoints, policy.rollback_steps, device)
        self.bad_steps = bad_steps = BadSteps(policy, saved, device, display.say)
        self.progress = progress = Progress(display.say)
        self.monitor = monitor = Monitor(
            handle, display, rank.metrics, progress, bad_steps, counter, options.show_validation
        )
        self.later: list[Callback] = []
        """The callbacks that `begin` adds."""
        stalls = StallWatch(options.stall_seconds, rank.meeting.store, display.fail, display.warn)
        slow_ranks = SlowRankWatch(device, monitor.on_slow_rank)
        rank.held.enter_context(stalls)
        rank.held.callback(monitor.recorder.flush)  # an error in an evaluation does not lose the step's record
        bad_steps.on_stop = monitor.on_bad_step
        job.progress, job.bad_steps, job.prunes = progress, bad_steps, bool(options.keep_checkpoints)
        job.say, job.on_stop = display.say, monitor.on_stop
        job.on_evaluated, job.on_routed = monitor.on_evaluated, monitor.count_routes
        job.on_skip += [monitor.on_skip, stalls.on_progress]
        job.after_step.append(lambda step: monitor.recorder.flush())
        job.on_rollback += [progress.on_rollback, monitor.on_rollback, stalls.on_progress]
        job.on_rollback.append(lambda step, manifest: bad_steps.continue_from(manifest))
        watchers = bad_steps, progress, monitor, stalls
        job.callbacks = lambda: [slow_ranks, saved, *self.later, *watchers, *options.callbacks(handle)]

    def begin(self, plan: Plan, run: Run, start: Start, manifest: Manifest, lock: FolderLock | None) -> None:
        """Connect the rest, once the ranks have agreed on the flags and on where to start."""
        job, folder = self.job, plan.flags.get("save")
        manifest = manifest | Origin.of(start.checkpoint, start.manifest).manifest_entries()
        job.checkpoint, job.manifest = start.checkpoint, lambda: manifest
        self.saved.start, self.saved.folder = start, Path(folder) if folder and "://" not in folder else None
        self.progress.start_from(plan, start)
        self.bad_steps.set_command(manifest)
        if start.manifest and not (start.weights_only or self.progress.begins_stage):
            self.bad_steps.continue_from(start.manifest)
        new_tokens = NewTokens(run, start, manifest["tokenizer"], job.say)
        job.on_rollback.append(new_tokens.on_rollback)
        self.later.append(new_tokens)
        if (interval := self.rank.options.audit_interval) is not None:
            self._add_audit(run, interval)
        if lock:
            job.require_folder = self.saved.require_folder = lock.require_held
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
        job.on_rollback.append(lambda step, manifest: audit.forget_checks())
        self.later.append(audit)
