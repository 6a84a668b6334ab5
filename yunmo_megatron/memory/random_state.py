"""Saving and rewinding the random generators, so that a recomputation draws the same dropout masks."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from yunmo_megatron.memory.checkpoint import Snapshot


class RandomState:
    """The state of the random generators at the moment of construction.

    Args:
        device: A CUDA device adds its default generator to the CPU's, except during CUDA graph capture.
        snapshot: Records any further generators.
    """

    def __init__(self, device: torch.device, snapshot: Snapshot | None = None) -> None:
        self.device, self.snapshot, self.restore_others = device, snapshot, snapshot() if snapshot else None
        self.states = [torch.get_rng_state()]
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self.states.append(torch.cuda.get_rng_state(device))

    def may_have_moved(self) -> bool:
        """Whether numbers may have been drawn since this state was saved. Always True with a `snapshot`."""
        return self.snapshot is not None or not all(map(torch.equal, self.states, RandomState(self.device).states))

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """A context manager that rewinds the generators to this state, and on exit puts them back where they were."""
        now = RandomState(self.device, self.snapshot)
        self._restore()
        try:
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        torch.set_rng_state(self.states[0])
        for state in self.states[1:]:
            torch.cuda.set_rng_state(state, self.device)
        if self.restore_others:
            self.restore_others()
