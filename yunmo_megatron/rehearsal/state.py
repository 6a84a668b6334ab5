"""The bytes that a rank holds in weights, gradients and optimizer state, read from the tensors themselves."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer


def state_bytes(chunks: Sequence[nn.Module], optimizer: MegatronOptimizer) -> dict[str, int]:
    """Each storage counts once and whole, so Megatron's flat buffers count with their padding."""
    weights, seen = [weight for chunk in chunks for weight in chunk.parameters()], set[int]()

    def new_bytes(tensors: Iterable[object]) -> int:
        storages = (tensor.untyped_storage() for tensor in tensors if type(tensor) in (Tensor, nn.Parameter))  # type: ignore[attr-defined]
        sizes = {storage.data_ptr(): storage.nbytes() for storage in storages if storage.data_ptr() not in seen}
        seen.update(sizes)
        return sum(sizes.values())

    return {
        "weights": new_bytes(weights),
        "gradients": new_bytes(getattr(weight, name, None) for weight in weights for name in ("main_grad", "grad")),
        "optimizer": new_bytes(
            tensor
            for inner in _inner_optimizers(optimizer)
            for group in inner.param_groups
            for master in group["params"]
            for tensor in (master, *inner.state.get(master, {}).values())
        ),
    }


def _inner_optimizers(optimizer: MegatronOptimizer) -> Iterator[torch.optim.Optimizer]:
    if hasattr(optimizer, "chained_optimizers"):
        for chained in optimizer.chained_optimizers:
            yield from _inner_optimizers(chained)
    elif not optimizer.is_stub_optimizer:
        yield optimizer.optimizer
