"""Let a batch-size schedule run to its end, whether the run's length is given in steps or in samples."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from yunmo_megatron.planning.batch_sizes import batch_schedule
from yunmo_megatron.registry import Patch, Settings

if TYPE_CHECKING:
    from megatron.training.config import TrainingConfig

patch = Patch("launcher-batch-schedule", order=1000)


@patch.wrap("megatron.training.config.container:update_train_iters")
def count_the_steps(original: Callable[..., None], settings: Settings, train: TrainingConfig) -> None:
    """Stock asks its calculator of batch sizes before there is one."""
    if train.step_batch_size_schedule is None or train.train_iters:
        return original(train)
    steps = enumerate(_consumed_samples(train), 1)
    train.train_iters = next(step for step, samples in steps if samples >= train.train_samples)
    return None


def _consumed_samples(train: TrainingConfig) -> Iterator[int]:
    """After each step, without end."""
    from megatron.training import get_args

    flags = {"step-batch-size-schedule": train.step_batch_size_schedule, "seq-length": get_args().seq_length}
    changes, consumed, size = sorted(batch_schedule(flags).items(), reverse=True), 0, 0
    while True:
        while changes and changes[-1][0] <= consumed:
            _, size = changes.pop()
        consumed += size
        yield consumed
