"""Checkpointing the layers of one stack, with the state that a second run has to find as it was."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from megatron.core.tensor_parallel.random import get_cuda_rng_tracker
from megatron.core.transformer.moe.router import Router
from torch import Tensor

from yunmo_megatron.memory import checkpoint, is_recomputing

_thread = threading.local()
_ROUTER_COUNTERS = ("global_tokens_per_expert", "ga_steps", "local_tokens_per_expert")
Adapt = Callable[[list[Any], Callable[..., Any], tuple[Any, ...]], Callable[..., Any]]
"""From a checkpoint's layers, its function and that one's arguments, the function to run in its place."""


@dataclass
class _Pass:
    stack: Any
    checkpointed: int
    """Layers from this index on keep their activations."""
    adapt: Adapt | None
    next_layer: int = 0


@contextmanager
def running(stack: Any, keep_layers: int, adapt: Adapt | None = None) -> Iterator[None]:
    outer, _thread.current = getattr(_thread, "current", None), _Pass(stack, len(stack.layers) - keep_layers, adapt)
    try:
        yield
    finally:
        _thread.current = outer


def in_a_stack() -> bool:
    """Whether this checkpoint is that of whole layers, and not one that a layer makes inside itself."""
    return getattr(_thread, "current", None) is not None


def snapshot_random_streams() -> Callable[[], None]:
    """Megatron's own, from which each tensor-parallel rank draws its dropout."""
    streams = get_cuda_rng_tracker().get_states()
    return lambda: get_cuda_rng_tracker().set_states(dict(streams))


def checkpoint_layers(function: Callable[..., Any], *args: Any) -> Any:
    """`function` runs the stack's next layers."""
    current: _Pass = _thread.current
    config, start = current.stack.config, current.next_layer
    current.next_layer += config.recompute_num_layers if config.recompute_method == "uniform" else 1
    layers = [current.stack.layers[i] for i in range(start, min(current.next_layer, len(current.stack.layers)))]
    if current.adapt and start < current.checkpointed:
        function = current.adapt(layers, function, args)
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
        restore_streams, counts = snapshot_random_streams(), [counter.clone() for counter in counters]

        def restore() -> None:
            restore_streams()
            for counter, count in zip(counters, counts, strict=True):
                counter.copy_(count)

        return restore

    def run(*inputs: Any) -> Any:
        with _attributes_restored(layers if is_recomputing() else []):
            return function(*inputs)

    _thread.current = None
    try:
        return function(*args) if start >= current.checkpointed else checkpoint(run, *args, snapshot=snapshot)
    finally:
        _thread.current = current


@contextmanager
def _attributes_restored(layers: list[Any]) -> Iterator[None]:
    """Megatron parks tensors on its layers during a forward pass, and a recompute breaks off before they are cleared.

    Each would keep the recomputed activations before it alive until the next step.
    """
    holders = [own for layer in layers for own in (layer, *layer.children())]
    for name in ("token_dispatcher", "shared_experts", "_comm_manager"):
        holders += [inner for own in holders if (inner := getattr(own, name, None)) is not None]
    before = [dict(vars(own)) for own in holders]
    try:
        yield
    finally:
        for own, attributes in zip(holders, before, strict=True):
            vars(own).clear()
            vars(own).update(attributes)
