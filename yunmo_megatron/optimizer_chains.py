"""Megatron chains its optimizers, and a chain may hold further chains."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer


def leaves(optimizer: MegatronOptimizer) -> Iterator[Any]:
    """Those that update something on this rank. Each has a PyTorch optimizer as its `optimizer`."""
    if hasattr(optimizer, "chained_optimizers"):
        for inner in optimizer.chained_optimizers:
            yield from leaves(inner)
    elif not optimizer.is_stub_optimizer:
        yield optimizer
