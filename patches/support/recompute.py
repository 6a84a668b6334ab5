"""Checkpointing the layers of one stack, with the state that a second run has to find as it was."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from yunmo_megatron.memory import checkpoint

_thread = threading.local()
_ROUTER_COUNTERS = ("global_tokens_per_expert", "ga_steps", "local_tokens_per_expert")


@dataclass
class _Pass:
    stack: Any
    checkpointed: int
    """Layers from this index on keep their activations."""
    next_layer: int = 0


@contextmanager
def running(stack: Any, keep_layers: int) -> Iterator[None]:
    outer, _thread.current = getattr(_thread, "current", None), _Pass(stack, len(stack.layers) - keep_layers)
    try:
        yield
    finally:
        _thread.current = outer


def in_a_stack() -> bool:
    """Whether this checkpoint is that of whole layers, and not one that a layer makes inside itself."""
    return getattr(_thread, "current", None) is not None


def checkpoint_layers(function: Callable[..., Any], *args: Any) -> Any:
    """`function` runs the stack's next layers."""
    current: _Pass = _thread.current
    config, start = current.stack.config, current.next_layer
    current.next_layer += config.recompute_num_layers if config.recompute_method == "uniform" else 1
    layers = [current.stack.layers[i] for i in range(start, min(current.next_layer, len(current.stack.layers)))]
    routers = [getattr(getattr(layer, "mlp", None), "router", None) for layer in layers]
    counters = [
        counter
        for router in routers
        if isinstance(router, Router)
        for name in _ROUTER_COUNTERS
        if isinstance(counter := getattr(router, name, None), Tensor)
    ]

    def snapshot() -> Callable[[], None]:
        """The tensor-parallel random streams, and the routers' running counts, on which a loss may depend."""
        streams, counts = get_cuda_rng_tracker().get_states(), [counter.clone() for counter in counters]

        def restore() -> None:
            get_cuda_rng_tracker().set_states(dict(streams))
            for counter, count in zip(counters, counts, strict=True):
                counter.copy_(count)

        return restore

    _thread.current = None
    try:
        return function(*args) if start >= current.checkpointed else checkpoint(function, *args, snapshot=snapshot)
    finally:
        _thread.current = current
