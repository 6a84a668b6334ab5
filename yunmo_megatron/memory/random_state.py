"""The state of PyTorch's default generators, so that a replay draws the dropout masks of the first run."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class RandomState:
    device: torch.device
    host: Tensor
    gpu: Tensor | None

    @classmethod
    def on(cls, device: torch.device) -> "RandomState":
        readable = device.type == "cuda" and not torch.cuda.is_current_stream_capturing()
        return cls(device, torch.get_rng_state(), torch.cuda.get_rng_state(device) if readable else None)

    def has_moved(self) -> bool:
        """Whether anything has been drawn since."""
        now = RandomState.on(self.device)
        pairs = (self.host, now.host), (self.gpu, now.gpu)
        return any(old is not None and new is not None and not torch.equal(old, new) for old, new in pairs)

    @contextmanager
    def rewound(self) -> Iterator[None]:
        """Draws inside repeat those that followed this state, and leave no trace."""
        now = RandomState.on(self.device)
        self._restore()
        try:
            yield
        finally:
            now._restore()

    def _restore(self) -> None:
        torch.set_rng_state(self.host)
        if self.gpu is not None:
            torch.cuda.set_rng_state(self.gpu, self.device)
