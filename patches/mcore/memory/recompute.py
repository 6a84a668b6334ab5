"""Checkpointing some layers of a stack, with the state that their second run has to find as it was."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from megatron.core.transformer.moe.router import Router
from torch import Tensor, nn

from yunmo_megatron.memory import checkpoint, is_recomputing
from yunmo_patches.mcore.memory.replay import Fp8Replay, snapshot_random_streams

_ROUTER_COUNTERS = ("global_tokens_per_expert", "ga_steps", "local_tokens_per_expert")


def checkpoint_layers(layers: Sequence[nn.Module], function: Callable[..., Any], args: tuple[object, ...]) -> Any:
    """`function(*args)`, which runs `layers`, keeping only `args` for the backward pass."""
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

    def run(*inputs: object) -> Any:
        with _attributes_restored(layers if is_recomputing() else []):
            return function(*inputs)

    with Fp8Replay(layers) as fp8:
        return checkpoint(fp8.wrap(run), *args, snapshot=snapshot)


@contextmanager
def _attributes_restored(layers: Sequence[nn.Module]) -> Iterator[None]:
    """Megatron stores tensors on its layers during a forward pass, and a recompute stops before they are cleared.

    Each would keep the recomputed activations before it alive until the next step.
    """
    holders: list[object] = [module for layer in layers for module in (layer, *layer.children())]
    for name in ("token_dispatcher", "shared_experts", "_comm_manager"):
        holders += [inner for holder in holders if (inner := getattr(holder, name, None)) is not None]
    before = [dict(vars(holder)) for holder in holders]
    try:
        yield
    finally:
        for holder, attributes in zip(holders, before, strict=True):
            vars(holder).clear()
            vars(holder).update(attributes)
