"""A run's `--step-batch-size-schedule`, walked without Megatron's calculator, which is made late and has a position."""

from bisect import bisect_right
from collections.abc import Iterator
from functools import cache

from yunmo_megatron.planning.batch_sizes import batch_schedule


class BatchSchedule:
    def __init__(self, text: str, sequence_length: int) -> None:
        self.changes, self.sizes = _parsed(text, sequence_length)

    def size_after(self, consumed_samples: int) -> int:
        """The global batch size of the step that follows this many samples."""
        return self.sizes[bisect_right(self.changes, consumed_samples) - 1]

    def consumed_samples(self) -> Iterator[int]:
        """After no step, after one, and so on without end."""
        consumed = 0
        while True:
            yield consumed
            consumed += self.size_after(consumed)


@cache  # a ramp has up to thousands of entries, and every step asks
def _parsed(text: str, sequence_length: int) -> tuple[list[int], list[int]]:
    sizes = batch_schedule({"step-batch-size-schedule": text, "seq-length": sequence_length})
    return list(sizes), list(sizes.values())
