"""Asking a checkpoint for the keys that it has, where our layers and Transformer Engine's name things differently."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from megatron.core.dist_checkpointing.dict_utils import dict_list_map_inplace
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedObject, ShardedTensor
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata

from yunmo_megatron.model.norm_names import FUSED_NORMS


def fit_keys(request: dict[str, Any], checkpoint: str | Path, *, reads_all: bool = False) -> None:
    """Edit, in place, the sharded state dict that says what to load from `checkpoint`.

    Args:
        reads_all: Ask also for extra states that no layer uses, since the load fails on a key that is left over.
    """
    stored = load_sharded_metadata(str(checkpoint))

    def fit(value: object) -> object:
        # Transformer Engine gives every module an extra state. It holds FP8's scaling history, or nothing.
        if isinstance(value, ShardedObject) and value.key.endswith("_extra_state"):
            unused = (value.data is None and not reads_all) or value.unique_key not in stored
            return LocalNonpersistentObject(value.data) if unused else value
        if isinstance(value, ShardedTensor) and value.key not in stored:
            for pair in FUSED_NORMS:
                for ours, theirs in (pair, pair[::-1]):
                    if (key := value.key.replace(f".{ours}", f".{theirs}")) in stored:
                        return replace(value, key=key)
        return value

    dict_list_map_inplace(fit, request)
