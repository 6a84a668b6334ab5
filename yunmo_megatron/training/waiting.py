"""Measuring how long a rank waits in collectives during a stretch of work."""

import functools
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

_CALLS = "all", "_all", "reduce", "_reduce", "broadcast", "gather", "scatter", "send", "recv", "barrier", "_end_coal"
"""How the names of a process group's methods begin, if they communicate."""


class WaitClock:
    """From `start` to `stop` it times every collective, and every wait for one that was started earlier.

    On a GPU it times the stream with events, since the host only queues the work. Once stopped, it costs nothing.
    """

    def __init__(self, device: str) -> None:
        self.on_gpu = device == "cuda"
        self._spans: list[tuple[Any, Any]] = []
        self._originals: dict[tuple[type, str], object] = {}

    def start(self) -> None:
        calls = [(dist.ProcessGroup, name) for name in vars(dist.ProcessGroup) if name.startswith(_CALLS)]
        for owner, name in (*calls, (dist.Work, "wait")):
            self._originals[owner, name] = vars(owner)[name]
            setattr(owner, name, self._timed(getattr(owner, name)))
        self._spans, self._began = [], self._now()

    def stop(self) -> tuple[float, float]:
        """The seconds since `start`, and how many of them were spent waiting."""
        while self._originals:
            (owner, name), original = self._originals.popitem()
            setattr(owner, name, original)
        ended = self._now()
        if self.on_gpu:
            torch.cuda.synchronize()
        return self._seconds(self._began, ended), sum(self._seconds(*span) for span in self._spans)

    def _timed(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def timed(*args: object, **kwargs: object) -> Any:
            if self.on_gpu and not self._on_the_main_stream():
                return method(*args, **kwargs)
            began, result = self._now(), method(*args, **kwargs)
            self._spans.append((began, self._now()))
            return result

        return timed

    @staticmethod
    def _on_the_main_stream() -> bool:
        """A wait on another stream overlaps with work, and one in the capture of a graph cannot be timed."""
        return torch.cuda.current_stream() == torch.cuda.default_stream()

    def _now(self) -> Any:
        if not self.on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event

    def _seconds(self, began: Any, ended: Any) -> float:
        return began.elapsed_time(ended) / 1e3 if self.on_gpu else ended - began
