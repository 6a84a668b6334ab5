"""The Megatron callback that knows where a run is: its stage, its last step, and the tokens seen so far."""

from collections.abc import Callable, Mapping
from dataclasses import asdict
from itertools import islice
from typing import Any

from megatron.core import num_microbatches_calculator as batch_sizes
from megatron.core.optimizer_param_scheduler import OptimizerParamScheduler
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config, get_train_state

from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.gathering import distinct_values
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.training.schedule import BatchSchedule
from yunmo_megatron.training.stages import Stage, begins_a_stage, stage_of


def learning_rate(param_groups: list[dict[str, Any]]) -> float:
    """That of the groups which follow `--lr`; 0 on a rank that has none."""
    return max((float(group["lr"]) for group in param_groups if group.get("default_config", True)), default=0.0)


class Progress(Callback):
    """Steps are numbered on from the stages before. Counts of samples, and schedules, are a stage's own."""

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say, self.start, self.stage = say, Start(), Stage()
        self.begins_stage = self.same_data = False
        self.tokens = self.last_step = 0
        self.planned_samples = 0
        """What `consumed_train_samples` will be after the last step."""

    def start_from(self, plan: Plan, start: Start) -> None:
        self.start, self.begins_stage = start, begins_a_stage(plan, start)
        self.stage, self.same_data = stage_of(plan, start)

    def on_data_init_start(self, context: CallbackContext) -> None:
        """The checkpoint has been loaded, and the schedules have been built for the stage's own length."""
        state, train, manifest = context.train_state, get_run_config().train, self.start.manifest or {}
        if state.iteration or state.consumed_train_samples or self.start.step:
            self._count_tokens_of(manifest)
        if self.begins_stage and context.scheduler:
            self._begin_stage(context.scheduler)
        steps = train.train_iters or 0
        train.train_iters = train.train_iters and steps + self.stage.steps_before
        self.last_step, self.planned_samples = steps + self.stage.steps_before, steps * train.global_batch_size
        if train.step_batch_size_schedule:
            counts = BatchSchedule(train.step_batch_size_schedule, get_args().seq_length).consumed_samples()
            self.planned_samples = next(islice(counts, steps, None))

    def _begin_stage(self, scheduler: OptimizerParamScheduler) -> None:
        state, stage = get_train_state(), self.stage
        stage.sample_offset += state.consumed_train_samples if self.same_data else 0
        state.consumed_train_samples = state.skipped_train_samples = state.consumed_valid_samples = 0
        batch_sizes.update_num_microbatches(0, consistency_check=False)
        scheduler.num_steps = 0
        scheduler.step(0)
        rate = max(distinct_values(learning_rate(scheduler.optimizer.param_groups)))
        kept = get_run_config().checkpoint.load_optim and not self.start.weights_only
        data = f"goes on at sample {stage.sample_offset:,}" if self.same_data else "starts anew, in a new order"
        self.say(
            f"Stage '{stage.name}' begins after step {stage.steps_before}, with {'the' if kept else 'no'} optimizer "
            f"state of the stage before. Its data {data}, and its learning rate starts at {rate:.3g}."
        )

    def on_rollback(self, step: int, manifest: Mapping[str, Any]) -> None:
        self._count_tokens_of(manifest)

    def _count_tokens_of(self, manifest: Mapping[str, Any]) -> None:
        """`manifest` is that of the checkpoint that has just been loaded."""
        state, length = get_train_state(), manifest.get("megatron", {}).get("seq-length") or get_args().seq_length
        self.tokens = manifest.get("tokens", (state.consumed_train_samples - state.skipped_train_samples) * length)

    def manifest_entries(self) -> dict[str, object]:
        entries: dict[str, object] = {"tokens": self.tokens, "last_step": self.last_step}
        return entries | ({"stage": asdict(self.stage)} if self.stage.name else {})
