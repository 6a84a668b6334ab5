"""The Megatron callback that carries out `--on-bad-step`."""

import math
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training import async_utils
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config, get_train_state

from yunmo_megatron.checkpoints.decisions import DECISIONS, BadStep, Cause, read_decisions, write_decisions
from yunmo_megatron.errors import TrainingError
from yunmo_megatron.gathering import from_rank_zero
from yunmo_megatron.registry.agreement import ranks_in_words
from yunmo_megatron.registry.manifest import digest
from yunmo_megatron.training.guard import UpdateGate
from yunmo_megatron.training.options import BadStepPolicy
from yunmo_megatron.training.saved import SavedCheckpoints, settings_of
from yunmo_megatron.training.spikes import SpikeDetector
from yunmo_megatron.training.step_state import StepState

_MOST_RANKS_NAMED = 16


class BadSteps(Callback):
    """A step is judged before its update. One that is passed over leaves the run as `--iterations-to-skip` would.

    Args:
        saved: The checkpoints that a rollback may return to.
        device: Where the process group reduces.
    """

    def __init__(self, policy: BadStepPolicy, saved: SavedCheckpoints, device: str, say: Callable[[str], None]) -> None:
        self.policy, self.saved, self.device, self.say = policy, saved, device, say
        self.detector = SpikeDetector(policy.spike_sigmas)
        self.decisions: dict[int, BadStep] = {}
        self.current: BadStep | None = None
        """What is wrong with the step under way, once it has been judged."""
        self.on_stop: Callable[[BadStep], None] = lambda bad: None
        self.gate: UpdateGate | None = None
        self.state: StepState | None = None
        self.command = ""

    def set_command(self, manifest: Mapping[str, Any]) -> None:
        """`manifest` is what this run's checkpoints will record."""
        self.command = digest(settings_of(manifest) | {"bad steps": asdict(self.policy)})

    def continue_from(self, manifest: Mapping[str, Any]) -> None:
        """With the recent steps that a checkpoint's manifest records, the run judges as the unbroken one did."""
        self.detector = SpikeDetector(self.policy.spike_sigmas, manifest.get("recent_steps", ()))

    def manifest_entries(self) -> dict[str, object]:
        return {"recent_steps": list(self.detector.history)}

    def passes_over(self, step: int) -> bool:
        return any(step in bad.passed_over for bad in self.decisions.values())

    @property
    def held_back(self) -> bool:
        """Whether the step under way made no update, for being bad."""
        return self.current is not None and self.current.action != "report"

    def on_train_start(self, context: CallbackContext) -> None:
        self.gate = UpdateGate(context.optimizer, self._allows, self.device) if context.optimizer else None
        if self.gate and self.policy.action in ("skip", "rollback"):
            self.state = StepState(context.model, context.optimizer)
        if folder := self.saved.folder:
            self.decisions = {bad.step: bad for bad in from_rank_zero(lambda: self._read(folder))}
            ahead = sorted(step for step in self.decisions if step > context.train_state.iteration)
            if ahead := [step for step in ahead if self.passes_over(step)]:
                self.say(
                    f"As {folder / DECISIONS} says, these bad steps are passed over: {', '.join(map(str, ahead))}."
                )

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.current = None
        if self.state:
            self.state.record()

    def on_train_step_end(self, context: CallbackContext) -> None:
        if (bad := self.current) is None:
            if not context.skipped_iter:
                self.saved.on_sound_step(context.train_state.iteration + 1)
            return
        finding = self._describe(bad)
        if bad.action == "report":
            self.saved.on_sound_step(bad.step)
            self.say(f"{finding} Training goes on; --on-bad-step could pass over such steps.")
            return
        in_a_row = self._bad_steps_before(bad.step) + 1
        if in_a_row >= self.policy.most_in_a_row and bad.action != "stop":
            bad.action, finding = "stop", f"{finding} That makes {in_a_row} bad steps in a row (--max-bad-steps)."
        if bad.action != "skip":
            async_utils.maybe_finalize_async_save(blocking=True)
        if bad.action == "rollback":
            self._choose_checkpoint(bad)
        if self.policy.action:
            self._store(bad)
        if bad.action == "stop":
            raise self._stop(bad, finding)
        assert self.state
        self.state.restore()
        self.say(f"{finding} {self._outcome(bad)}")

    def _allows(self, loss: float | None, norm: float | None) -> bool:
        assert self.gate
        cause, action = self.detector.judge(loss, norm), self.policy.action
        if self.gate.overflowed and not action:  # in fp16 the loss scaler passes over it
            return False
        if cause:
            step, action = get_train_state().iteration + 1, action or ("stop" if cause == "non_finite" else None)
            self.current = BadStep(
                step=step,
                first_step=step,
                cause=cause,
                action="report" if action is None else "stop" if self.gate.too_late else action,
                loss=_if_finite(loss),
                grad_norm=_if_finite(norm),
            )
        if not (self.held_back or self.gate.overflowed):
            self.detector.history.append((loss, norm))
        return not self.held_back

    def _describe(self, bad: BadStep) -> str:
        assert self.gate
        if bad.cause != "non_finite":
            figures: dict[Cause, tuple[str, float | None]] = {
                "loss_spike": ("loss", bad.loss),
                "grad_norm_spike": ("gradient norm", bad.grad_norm),
            }
            name, value = figures[bad.cause]
            return f"The {name} spikes to {value:.4g} at step {bad.step}."
        hosts = self.gate.ranks_without_a_finite_loss()
        bad.ranks = list(hosts)[:_MOST_RANKS_NAMED]
        where = f": the loss of {ranks_in_words(list(hosts))}, on {hosts[bad.ranks[0]]}" if hosts else ""
        more = " and other hosts" * (len(set(hosts.values())) > 1)
        return f"The loss or the gradient is not finite at step {bad.step}{where}{more}."

    def _bad_steps_before(self, step: int) -> int:
        """Since the last update."""
        count, listed = 0, get_run_config().train.iterations_to_skip
        while self.passes_over(step := step - 1) or step in listed:
            count += step in self.decisions and bool(self.decisions[step].passed_over)
        return count

    def _choose_checkpoint(self, bad: BadStep) -> None:
        """A checkpoint that has led to nothing but bad steps, also after a rollback, is not a good one."""
        first, suspect = bad.step - self.policy.rollback_steps, None
        if (before := self.decisions.get(bad.step - 1)) and before.checkpoint is not None:
            suspect = before.checkpoint if all(map(self.passes_over, range(before.checkpoint + 1, bad.step))) else None
        bad.checkpoint = self.saved.go_back(first, suspect)
        if bad.checkpoint is None:
            bad.action = "skip"
        else:
            bad.first_step = max(first, bad.checkpoint + 1)

    def _read(self, folder: Path) -> list[BadStep]:
        """A launcher restarts a run that has stopped, too. That must not train up to the bad step again and again."""
        decisions = read_decisions(folder)
        for bad in decisions:
            if bad.command == self.command and bad.step > get_train_state().iteration:
                raise TrainingError(
                    f"This command has already stopped at step {bad.step}, for a bad step ({bad.cause}), so it does "
                    f"not train up to it again. {self._remedies(bad)} To try the step again as it is, remove its "
                    f"entry from {folder / DECISIONS}."
                )
        return decisions

    def _store(self, bad: BadStep) -> None:
        self.decisions[bad.step] = replace(bad, command=self.command) if bad.action == "stop" else bad
        if folder := self.saved.folder:
            if dist.get_rank() == 0:
                self._write(folder)
            dist.barrier()

    def _write(self, folder: Path) -> None:
        self.saved.require_folder()
        try:
            write_decisions(folder, self.decisions.values())
        except OSError as error:
            raise TrainingError(
                f"Writing {folder / DECISIONS} failed on rank 0: {error}. If the disk is full, free some space. The "
                "same command continues from the last checkpoint."
            ) from error

    def _outcome(self, bad: BadStep) -> str:
        if bad.action == "skip":
            return "Its batch is passed over" + (
                ", since --save has no checkpoint to go back to." if self.policy.action == "rollback" else "."
            )
        batches = "its batch" if bad.first_step == bad.step else f"the batches of steps {bad.first_step} to {bad.step}"
        return f"The run goes back to step {bad.checkpoint}, and will pass over {batches}."

    def _stop(self, bad: BadStep, finding: str) -> TrainingError:
        assert self.gate
        if self.policy.action:
            self.on_stop(bad)
        untouched = "The checkpoints" if self.gate.too_late else "The weights, the optimizer and the checkpoints"
        return TrainingError(f"{finding} {untouched} are untouched. {self._remedies(bad)}")

    def _remedies(self, bad: BadStep) -> str:
        skipped = " ".join(map(str, sorted({*get_run_config().train.iterations_to_skip, bad.step})))
        advice = {
            None: " --on-bad-step skip does so without stopping.",
            "stop": " A higher --spike-sigmas lets such a step through." * (bad.cause != "non_finite"),
        }.get(self.policy.action, " If the data has changed for good, resume without --on-bad-step for some steps.")
        return f"Lower --lr, or resume with --iterations-to-skip {skipped} to pass over this batch.{advice}"


def _if_finite(value: float | None) -> float | None:
    return value if value is not None and math.isfinite(value) else None
