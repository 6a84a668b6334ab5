"""The bytes that a rank holds in weights, gradients and optimizer state, read from the tensors themselves."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from torch import Tensor, nn

from yunmo_megatron.optimizer_chains import leaves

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
            for leaf in leaves(optimizer)
            for group in leaf.optimizer.param_groups
            for master in group["params"]
            for tensor in (master, *leaf.optimizer.state.get(master, {}).values())
        ),
    }
