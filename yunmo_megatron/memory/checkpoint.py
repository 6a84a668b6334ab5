"""Non-reentrant activation checkpointing that can also rewind state which PyTorch does not track."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import torch.utils.checkpoint

Snapshot = Callable[[], Callable[[], None]]
"""A function that records some state, such as Megatron's RNG tracker, and returns a function that restores it."""

_thread = threading.local()


def is_recomputing() -> bool:
    """Whether this thread is inside the recomputation of a `checkpoint`, where logging and counting would repeat."""
    return getattr(_thread, "recomputing", False)


def checkpoint[T](function: Callable[..., T], *args: object, snapshot: Snapshot | None = None) -> T:
    """Run `function(*args)` without keeping its activations, and recompute them in the backward pass.

    Args:
        function: The computation. Its result is returned.
        *args: Its arguments, which are all that is kept.
        snapshot: Records any other state that `function` changes. Like PyTorch's random state, that state is
            rewound for the recomputation, and restored after it.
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
