"""Non-reentrant activation checkpointing that also rewinds state which PyTorch does not know of."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch.utils.checkpoint

Snapshot = Callable[[], Callable[[], None]]
"""Records some state, and returns the function that puts it back."""

_thread = threading.local()


def is_recomputing() -> bool:
    """True while `checkpoint` runs a function for the second time. Logging and counting should then hold off."""
    return getattr(_thread, "recomputing", False)


def checkpoint(function: Callable[..., Any], *args: Any, snapshot: Snapshot | None = None) -> Any:
    """`function(*args)`, keeping only `args` for the backward pass.

    The second run starts from the first run's random state and `snapshot`, and leaves no trace in either.
    """
    rewind = snapshot() if snapshot else None

    @contextmanager
    def recomputing() -> Iterator[None]:
        outer, resume = is_recomputing(), snapshot() if snapshot else None
        _thread.recomputing = True
        try:
            if rewind:
                rewind()
            yield
        finally:
            _thread.recomputing = outer
            if resume:
                resume()

    return torch.utils.checkpoint.checkpoint(
        function, *args, use_reentrant=False, context_fn=lambda: (nullcontext(), recomputing())
    )
