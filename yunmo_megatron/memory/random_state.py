"""The state of the random generators, so that a replay draws the dropout masks of the first run."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from yunmo_megatron.memory.checkpoint import Snapshot


class RandomState:
    """That of PyTorch's default generators, on the host and on `device`, and of any that `snapshot` records."""

    def __init__(self, device: torch.device, snapshot: Snapshot | None = None) -> None:
        self.device, self.snapshot, self.restore_others = device, snapshot, snapshot() if snapshot else None
        self.states = [torch.get_rng_state()]
        if device.type == "cuda" and not torch.cuda.is_current_stream_capturing():
            self.states.append(torch.cuda.get_rng_state(device))

    def may_have_moved(self) -> bool:
        return self.snapshot is not None or not all(map(torch.equal, self.states, RandomState(self.device).states))

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Draws inside repeat those that followed this state, and leave no trace."""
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
