"""Checkpoints move between our layers and Transformer Engine's, and between a GPU and a CPU."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer

changes = Changes()
_LOAD = "megatron.training.checkpointing:load_checkpoint"
_DISTRIBUTED = "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer"
_REORDER = "reorder_optimizer_buffers"
changes.uses(f"{_DISTRIBUTED}._compute_per_buffer_param_layout", "params", "bucket_size", "ddp_config")


@changes.before("megatron.core.dist_checkpointing.serialization:load", "sharded_state_dict", "checkpoint_dir", "strict")
def fit_keys_to_checkpoint(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.core.dist_checkpointing.validation import StrictHandling, parse_strict_flag

    from yunmo_patches.mcore.checkpoints.keys import fit_keys

    reads_all = parse_strict_flag(arguments["strict"]) == StrictHandling.RAISE_ALL
    fit_keys(arguments["sharded_state_dict"], arguments["checkpoint_dir"], reads_all=reads_all)


@changes.after("megatron.core.optimizer.optimizer:MegatronOptimizer.__init__")
def convert_optimizer_state(optimizer: MegatronOptimizer, settings: Settings) -> None:
    from yunmo_patches.mcore.checkpoints.optimizer_state import convert_on_load

    convert_on_load(optimizer.optimizer)


@changes.rewrite(
    _LOAD,
    "optim_sd_kwargs = dict(metadata=sharded_sd_metadata, is_loading=True)",
    before="if gen_sd_optim is not None: note_saved_layers(sharded_sd_metadata, ckpt_args, args)",
    name=_REORDER,
    proof=False,
)
def note_saved_layers(settings: Settings, metadata: dict[str, Any], saved: Namespace, current: Namespace) -> None:
    from yunmo_patches.mcore.checkpoints.buffer_order import record_saved_layers

    record_saved_layers(metadata, saved, current)


@changes.wrap(f"{_DISTRIBUTED}.sharded_param_state_dp_reshardable", name=_REORDER, proof=False)
def read_buffers_in_saved_order(
    original: Callable[..., dict[Any, Any]],
    settings: Settings,
    self: DistributedOptimizer,
    model_sharded_state_dict: dict[str, Any],
    is_loading: bool = False,
    metadata: dict[str, Any] | None = None,
) -> dict[Any, Any]:
    from yunmo_patches.mcore.checkpoints.buffer_order import retarget

    state = original(self, model_sharded_state_dict, is_loading, metadata)
    return retarget(self, state, metadata) if is_loading and metadata else state


@changes.before(f"{_DISTRIBUTED}.load_parameter_state_from_dp_reshardable", "state_dict", name=_REORDER, proof=False)
def check_reordered_buffers(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.checkpoints.buffer_order import check_master_weights

    check_master_weights(arguments["self"], arguments["state_dict"])


@changes.rewrite(
    _LOAD,
    "not release and (not finetune) and load_rng and (not ignore_rng_state)",
    becomes="not (release or finetune or ignore_rng_state) and load_rng and random_state_fits(state_dict)",
    name="skip_random_state_of_other_device",
    proof=False,
)
def random_state_fits(settings: Settings, state: dict[str, Any]) -> bool:
    """A CPU's generator and a GPU's have states of different sizes, and neither can take the other's."""
    import torch

    saved = state.get("rng_state")
    if not isinstance(saved, list) or saved[0]["cuda_rng_state"].numel() == torch.cuda.get_rng_state().numel():
        return True
    settings.note("the checkpoint's random state is of another kind of device, so dropout starts from --seed")
    return False
