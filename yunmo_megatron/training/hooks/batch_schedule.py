"""Let a batch-size schedule run to its end, whether the run's length is given in steps or in samples."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.schedule import BatchSchedule

if TYPE_CHECKING:
    from megatron.training.config import TrainingConfig

patch = Patch("launcher-batch-schedule", order=1000)


@patch.wrap("megatron.training.config.container:update_train_iters")
def count_the_steps(original: Callable[..., None], settings: Settings, train: TrainingConfig) -> None:
    """Stock asks its calculator of batch sizes before there is one."""
    from megatron.training import get_args

    if train.step_batch_size_schedule is None or train.train_iters:
        return original(train)
    counts = BatchSchedule(train.step_batch_size_schedule, get_args().seq_length).consumed_samples()
    train.train_iters = next(step for step, samples in enumerate(counts) if samples >= train.train_samples)
    return None
