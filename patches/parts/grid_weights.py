"""The part of `tp-2d` that sums the gradients of copied weights, and gives blocks their places in a checkpoint."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import TRANSFORMER_LAYER

if TYPE_CHECKING:
    from megatron.core.dist_checkpointing.mapping import ShardedStateDict, ShardedTensor, ShardedTensorFactory
    from megatron.core.transformer.transformer_layer import TransformerLayer

changes = Changes()
_NAME = "layers_on_grid"


@changes.before(
    "megatron.core.distributed.finalize_model_grads:_allreduce_non_tensor_model_parallel_grads",
    "model",
    proof=False,
    name=_NAME,
)
def sum_gradients(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.tp2d.building import GridState
    from yunmo_patches.mcore.tp2d.weights import sum_gradients_of_copies

    sum_gradients_of_copies(arguments["model"], settings.store(GridState).grid)


@changes.wrap(f"{TRANSFORMER_LAYER}.sharded_state_dict", proof=False, name=_NAME)
def store_each_block_once(
    original: Callable[..., ShardedStateDict],
    settings: Settings,
    self: TransformerLayer,
    prefix: str = "",
    *args: object,
    **kwargs: object,
) -> ShardedStateDict:
    from yunmo_patches.mcore.tp2d.building import GridState
    from yunmo_patches.mcore.tp2d.weights import number_copies

    stored = original(self, prefix, *args, **kwargs)
    number_copies(stored, f"{prefix}self_attention.", settings.store(GridState).grid)
    return stored


@changes.wrap("megatron.core.transformer.mlp:apply_swiglu_sharded_factory", proof=False, name=_NAME)
def store_gate_and_up_by_columns(
    original: Callable[..., ShardedTensorFactory],
    settings: Settings,
    original_sh_ten: ShardedTensor,
    *args: object,
    **kwargs: object,
) -> ShardedTensorFactory:
    from yunmo_patches.mcore.tp2d.weights import keep_column_offsets

    return keep_column_offsets(original(original_sh_ten, *args, **kwargs), original_sh_ten)
