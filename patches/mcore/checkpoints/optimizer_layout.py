"""Loading an optimizer's state under another layout than the one that saved it.

A checkpoint stores moments and master weights under their parameters' names, so any layout can read them. The rest
(parameter groups, the step count, the loss scale) is stored once, as rank 0 had it, by position in its chain of
optimizers. That chain has other links when expert parallelism is on, and rank 0 has no step count for a link in which
it holds nothing. So here the structure is always this rank's own, and the stored values are matched by meaning.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from megatron.core.dist_checkpointing.dict_utils import dict_list_map_outplace, nested_values
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedBase
from megatron.core.dist_checkpointing.serialization import load_sharded_metadata
from megatron.core.optimizer.optimizer import get_param_group_identifier_tuple

from yunmo_megatron import ConfigError

State = dict[Any, Any]
_SHARDS = "yunmo_optimizer_shards"
_PLACEMENT = {"is_expert_parallel": False, "is_dsa_indexer": False}
"""Entries that tell parameter groups apart by where their parameters are, not by how they are trained."""


def load_by_meaning(
    load: Callable[[State], State], request: State, checkpoint: str, *, may_change_rates: bool
) -> State:
    """What `load(request)` gives, with the optimizer's state in the form that this rank's optimizer has.

    Args:
        load: Reads a sharded state dict from the checkpoint, and merges the unsharded part into the result.
        request: Megatron's sharded state dict, with this rank's optimizer under the key "optimizer".
        checkpoint: The folder that `load` reads.
        may_change_rates: Whether a parameter group may have other rates than any that was saved.
    """
    wanted = request["optimizer"]
    shards = [value for value in nested_values(wanted) if isinstance(value, ShardedBase)]
    stored = list(load_sharded_metadata(str(checkpoint)).values())
    _require_saved_kinds(shards, stored, checkpoint)
    _require_saved_buckets(shards, stored)
    rest = {key: value for key, value in request.items() if key != "optimizer"}
    loaded = load(rest | {_SHARDS: dict(enumerate(shards))})
    saved, read = loaded.get("optimizer", {}), loaded.pop(_SHARDS, {})
    places = {id(shard): index for index, shard in enumerate(shards)}

    def fill(value: object) -> object:
        if isinstance(value, ShardedBase):
            return read[places[id(value)]]
        return value.unwrap() if isinstance(value, LocalNonpersistentObject) else value

    own = dict_list_map_outplace(lambda value: value, wanted)  # new containers, since groups may be the live ones
    _take_rates(own, saved, may_change_rates)
    _take_step_count(own, saved)
    _take_loss_scale(own, saved)
    return loaded | {"optimizer": dict_list_map_outplace(fill, own)}


def flat_buffers_error(difference: str) -> ConfigError:
    """For the distributed optimizer's state in Megatron's default format, `dp_reshardable`."""
    return ConfigError(
        f"The optimizer's state is stored as flat buffers, which fit only the layout that saved them: {difference}. "
        "Resume it once as it was saved, with --dist-ckpt-optim-fully-reshardable, and save; or add --no-load-optim."
    )


def _require_saved_buckets(shards: list[ShardedBase], stored: list[ShardedBase]) -> None:
    shapes = {entry.key: tuple(entry.global_shape) for entry in stored}
    for shard in shards:
        if ".bucket_idx_" in shard.key and shapes.get(shard.key) != tuple(shard.global_shape):
            raise flat_buffers_error("their buckets had other sizes (see --overlap-grad-reduce and --ddp-bucket-size)")


def _require_saved_kinds(shards: list[ShardedBase], stored: list[ShardedBase], checkpoint: str) -> None:
    """Refuse an optimizer that keeps a kind of tensor, such as `exp_avg`, of which `checkpoint` has none."""

    def kinds(entries: Iterable[ShardedBase]) -> set[str]:
        return {entry.key.split(".")[2] for entry in entries if entry.key.startswith("optimizer.state.")}

    if missing := sorted(kinds(shards) - kinds(stored)):
        raise ConfigError(
            f"{checkpoint} has no {' or '.join(missing)} for this optimizer: it was saved by another optimizer, or in "
            "another precision. Restore those settings, or add --no-load-optim."
        )


def _holders(state: object, key: str) -> Iterator[State]:
    """The dicts in `state`, at any depth, that have `key`."""
    if isinstance(state, dict) and key in state:
        yield state
    elif isinstance(state, dict | list):
        for inner in state.values() if isinstance(state, dict) else state:
            yield from _holders(inner, key)


def _optimizers(state: object) -> list[State]:
    """The state dicts of the PyTorch optimizers in `state`, except those that store their groups as a shard."""
    return [holder for holder in _holders(state, "param_groups") if isinstance(holder["param_groups"], list)]


def _groups(state: object) -> list[State]:
    return [group for optimizer in _optimizers(state) for group in optimizer["param_groups"]]


def _take_rates(own: object, saved: object, may_change_rates: bool) -> None:
    twins = {get_param_group_identifier_tuple(group | _PLACEMENT): group for group in reversed(_groups(saved))}
    for group in _groups(own):
        twin = twins.get(get_param_group_identifier_tuple(group | _PLACEMENT))
        if twin is not None:
            group.update({key: twin[key] for key in twin.keys() - {"params", "step", *_PLACEMENT}})
        elif not may_change_rates:
            raise ConfigError(
                f"No parameter group in the checkpoint has this run's learning rates ({group.get('max_lr')} down to "
                f"{group.get('min_lr')}) and weight decay. Restore them; or, to train with the new ones, add "
                "--override-opt-param-scheduler, without --use-checkpoint-opt-param-scheduler."
            )


def _take_step_count(own: object, saved: object) -> None:
    """Megatron steps all parameters together. A link that held nothing has saved no count, or 0."""
    counts = [holder["common_step"] for holder in _holders(saved, "common_step")]
    counts += [group["step"] for group in _groups(saved) if group.get("step") is not None]
    if not counts:
        return
    step = max(map(int, counts))
    for holder in _optimizers(own):
        states = holder.get("state")
        if states is None:  # the distributed optimizer passes its count in the groups
            for group in holder["param_groups"]:
                group["step"] = step
        elif isinstance(states, dict) and ("common_step" in states or any(_holders(states, "exp_avg_sq"))):
            states["common_step"] = torch.tensor(float(step))


def _take_loss_scale(own: object, saved: object) -> None:
    """A chain scales its loss by its first link's scale."""
    first = next(_holders(saved, "grad_scaler"), None)
    for holder in _holders(own, "grad_scaler"):
        if first and first["grad_scaler"] and isinstance(holder["grad_scaler"], dict) and holder["grad_scaler"]:
            holder["grad_scaler"] = dict_list_map_outplace(_copied, first["grad_scaler"])


def _copied(value: object) -> object:
    return value.clone() if isinstance(value, torch.Tensor) else value
