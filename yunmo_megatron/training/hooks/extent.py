"""How far a run goes: the samples that it needs, where a stage's data begins, and why the loop ends early."""

from __future__ import annotations

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job
from yunmo_megatron.training.schedule import BatchSchedule

if TYPE_CHECKING:
    from megatron.training.config import TrainingConfig, ValidationConfig

patch = Patch("launcher-extent", order=1000)
_TRAINING = "megatron.training.training"
_STAGES, _SUPPLY = "start_a_stage", "stop_where_the_data_ends"
_MORE_DATA = (
    "Megatron goes only once through a blend that has no weights. Give each dataset a weight, as in "
    "--data-path 1 A 1 B, or shorten the run."
)


@dataclass
class _Supply:
    samples: int = 0
    """That the training data holds, counted as `consumed_train_samples` is; 0 if it does not end."""


@patch.wrap(f"{_TRAINING}:calculate_train_valid_test_num_samples")
def ask_for_the_samples_that_are_read(
    original: Callable[..., Any],
    settings: Settings,
    train: TrainingConfig,
    validation: ValidationConfig,
    **kwargs: Any,
) -> Any:
    """Stock leaves a batch-size schedule out, and under a late `--start-eval-at-iter` the evaluation at the end."""
    if kwargs["phase_transition_iterations"]:  # stock ends the last phase at --train-samples, and fails past it
        train = copy.copy(train)
        train.train_samples = train.train_samples or train.train_iters * train.global_batch_size
        kwargs["iteration"] = min(kwargs["iteration"], train.train_iters - 1)
    training, evaluation, test = original(train, validation, **kwargs)
    progress = Job.of(settings).progress
    if progress and not kwargs["phase_transition_iterations"]:
        training = progress.stage.sample_offset + max(progress.planned_samples, train.train_samples or 0)
    return training, None if evaluation is None else max(evaluation, test), test


@patch.rewrite(
    f"{_TRAINING}:build_train_valid_test_data_loaders",
    "consumed_train_samples_in_current_phase = train_state.consumed_train_samples",
    after="consumed_train_samples_in_current_phase += samples_of_earlier_stages()",
    name=_STAGES,
)
def samples_of_earlier_stages(settings: Settings) -> int:
    progress = Job.of(settings).progress
    return progress.stage.sample_offset if progress else 0


@patch.wrap(f"{_TRAINING}:backfill_consumed_samples_from_iteration", name=_STAGES)
def keep_a_stages_counts(original: Callable[[], None], settings: Settings) -> None:
    """Stock takes a count of 0 at a later step for that of an old checkpoint, and makes one up."""
    progress = Job.of(settings).progress
    if not (progress and progress.stage.steps_before):
        original()


@patch.before(
    "megatron.core.datasets.blended_megatron_dataset_builder:BlendedMegatronDatasetBuilder.__init__",
    "config",
    name=_STAGES,
)
def shuffle_anew(arguments: dict[str, Any], settings: Settings) -> None:
    """With the same seed, a dataset that an earlier stage had too would give the same samples again."""
    progress = Job.of(settings).progress
    if progress and progress.stage.shuffles:
        arguments["config"] = config = copy.copy(arguments["config"])
        config.random_seed += progress.stage.shuffles


@patch.before(
    "megatron.training.datasets.data_samplers:build_pretraining_data_loader",
    "dataset",
    "consumed_samples",
    name=_SUPPLY,
)
def measure_the_training_data(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
    from megatron.training.global_vars import get_run_config, get_train_state

    from yunmo_megatron.training.evaluation_data import split_of

    config, state, dataset = get_run_config(), get_train_state(), arguments["dataset"]
    split = split_of(dataset)
    if split is None or split.name != "train" or config.data.dataloader.dataloader_type in ("cyclic", "external"):
        return
    left = len(dataset) - arguments["consumed_samples"]
    settings.store(_Supply).samples = state.consumed_train_samples + left
    if state.iteration >= config.train.train_iters:
        arguments["consumed_samples"] = 0  # nothing is read, and stock refuses a dataset that has been read to its end
    elif left < get_current_running_global_batch_size():
        raise ConfigError(f"The training data has too few samples left for step {state.iteration + 1}. {_MORE_DATA}")


@patch.before(f"{_TRAINING}:train", name=_SUPPLY)
def warn_of_too_little_data(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.training import get_args

    from yunmo_megatron.gathering import distinct_values

    supply, job = settings.store(_Supply), Job.of(settings)
    supply.samples = 0 if get_args().phase_transition_iterations else max(distinct_values(supply.samples))
    if job.progress and 0 < supply.samples < job.progress.planned_samples:
        job.say(
            f"The training data has {supply.samples:,} of the {job.progress.planned_samples:,} samples that the run "
            f"needs, so it will stop early. {_MORE_DATA}"
        )


@patch.wrap(f"{_TRAINING}:checkpoint_and_decide_exit", name=_SUPPLY)
def say_why_the_loop_ends(original: Callable[..., bool], settings: Settings, *args: object, **kwargs: object) -> bool:
    from megatron.training.global_vars import get_run_config

    train, job = get_run_config().train, Job.of(settings)
    if not _data_has_run_out(settings.store(_Supply)):
        if ends := original(*args, **kwargs):
            job.on_stop(_reason(train), None)
        return ends
    interval, train.exit_interval = train.exit_interval, 1  # Megatron then saves, and leaves its loop
    original(*args, **kwargs)
    train.exit_interval = interval
    job.on_stop("the training data has run out", _MORE_DATA)
    return True


def _data_has_run_out(supply: _Supply) -> bool:
    from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
    from megatron.training.global_vars import get_args, get_run_config, get_train_state

    state, train = get_train_state(), get_run_config().train
    if not supply.samples or state.iteration >= train.train_iters:
        return False
    consumed, size = state.consumed_train_samples, get_current_running_global_batch_size()
    if train.step_batch_size_schedule:
        size = BatchSchedule(train.step_batch_size_schedule, get_args().seq_length).size_after(consumed)
    return supply.samples < consumed + size


def _reason(train: TrainingConfig) -> str:
    """In the order in which Megatron looks. Every rank must call it."""
    from megatron.training.global_vars import get_args, get_signal_handler, get_train_state

    step = get_train_state().iteration
    if train.exit_signal_handler and any(get_signal_handler().signals_received()):
        return "it got a signal to stop"
    if train.exit_interval and step % train.exit_interval == 0:
        return f"--exit-interval is {train.exit_interval}"
    if step in (get_args().phase_transition_iterations or ()):
        return "--phase-transition-iterations names this step"
    return f"the time of --exit-duration-in-mins {train.exit_duration_in_mins} is up"
