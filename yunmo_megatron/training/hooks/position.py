"""The position in the data and in the schedule: the same on every rank, and the same after a restart."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job

if TYPE_CHECKING:
    from megatron.core.rerun_state_machine import RerunDataIterator
    from megatron.training.config import PretrainConfigContainer
    from megatron.training.state import TrainState

patch = Patch("launcher-position", order=1000)
_TRAINING = "megatron.training.training"
_SKIPPING = "skip_batches"
type Iterators = RerunDataIterator | list[RerunDataIterator | None] | None
"""One for each virtual pipeline stage, and None where a rank reads no data."""


@dataclass
class _Loop:
    never_updates: bool = False
    """The caller's `run_train_loop_without_updates`."""
    skipping: bool = False


@patch.before(f"{_TRAINING}:train", "run_train_loop_without_updates", name=_SKIPPING)
def remember_the_loops_mode(arguments: dict[str, Any], settings: Settings) -> None:
    settings.store(_Loop).never_updates = arguments["run_train_loop_without_updates"]


# Stock passes over a batch on one tensor-parallel rank and one virtual stage alone, and then leaves out the step's
# evaluation, save and exit. Here a skipped step goes through the loop as a step without an update. Batches that a
# packing scheduler makes are left to stock, which refuses to skip them.
patch.rewrite(
    f"{_TRAINING}:train",
    "(iteration + 1) in cfg.train.iterations_to_skip",
    becomes="(iteration + 1) in cfg.train.iterations_to_skip and getattr(config, 'sequence_packing_scheduler', None)",
    name=_SKIPPING,
)


@patch.rewrite(
    f"{_TRAINING}:train",
    "train_data_iterator = next_train_iterator(iteration, train_data_iterator)",
    after="run_train_loop_without_updates = pass_over_a_skipped_batch(train_data_iterator, cfg, train_state)",
    name=_SKIPPING,
)
def pass_over_a_skipped_batch(
    settings: Settings, iterators: Iterators, config: PretrainConfigContainer, state: TrainState
) -> bool:
    """Returns whether the step is to make no update."""
    loop, job, step = settings.store(_Loop), Job.of(settings), state.iteration + 1
    loop.skipping = step in config.train.iterations_to_skip or bool(job.bad_steps and job.bad_steps.passes_over(step))
    if loop.skipping:
        from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
        from megatron.core.num_microbatches_calculator import get_num_microbatches as micro_batches

        for iterator in each_iterator(iterators):
            for _ in range(micro_batches()):
                next(iterator)
            if hasattr(iterator, "advance"):  # a rerun must not replay them
                iterator.advance()
        state.skipped_train_samples += get_current_running_global_batch_size()
        for listener in job.on_skip:
            listener(step)
    return loop.never_updates or loop.skipping


@patch.rewrite(
    f"{_TRAINING}:train",
    "callback_manager.trigger('on_train_step_end')",
    after="if count_a_bad_step_as_skipped(train_state):\n    skipped_iter = 0",
    name=_SKIPPING,
)
def count_a_bad_step_as_skipped(settings: Settings, state: TrainState) -> bool:
    """From here it goes through the loop as a step that was skipped beforehand does."""
    from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size

    loop, steps = settings.store(_Loop), Job.of(settings).bad_steps
    loop.skipping = bool(steps and steps.held_back)
    state.skipped_train_samples += get_current_running_global_batch_size() * loop.skipping
    return loop.skipping


@patch.wrap(f"{_TRAINING}:training_log", name=_SKIPPING)
def log_no_skipped_step(original: Callable[..., bool], settings: Settings, *args: object, **kwargs: object) -> bool:
    """It would count in the mean of the losses."""
    return False if settings.store(_Loop).skipping else original(*args, **kwargs)


@patch.before(f"{_TRAINING}:pretrain", "suppress_microbatch_rampup_handling")
def go_on_at_a_new_batch_size(arguments: dict[str, Any], settings: Settings) -> None:
    """With `--save`, stock ends the job at each change, with status 0, and expects to be started again."""
    arguments["suppress_microbatch_rampup_handling"] = True


# The schedule counts the samples that led to an update. On a restart stock puts all that were read in their place,
# which differs after a skipped step, an overflow in fp16, or a load without the optimizer.
patch.rewrite(
    "megatron.training.checkpointing:load_checkpoint",
    "opt_param_scheduler.num_steps != current_train_state.consumed_train_samples",
    becomes="override_ckpt_iteration is not None",
    name="keep_the_schedules_own_count",
)


@patch.wrap("megatron.core.rerun_state_machine:RerunDataIterator.__next__")
def record_each_batch(original: Callable[..., Any], settings: Settings, self: RerunDataIterator) -> Any:
    batch = original(self)
    Job.of(settings).on_batch(self, batch)
    return batch


def each_iterator(iterators: Iterators) -> Iterator[RerunDataIterator]:
    if isinstance(iterators, list):
        for inner in iterators:
            yield from each_iterator(inner)
    elif iterators is not None:
        yield iterators
