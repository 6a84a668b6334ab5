"""An optimizer's state resumes under any layout; or, where it cannot, the run is refused and told what to add."""

from __future__ import annotations

from argparse import Namespace
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, ConfigError, Settings
from yunmo_megatron.checkpoints.files import SAVING

if TYPE_CHECKING:
    from megatron.core.optimizer import MegatronOptimizer

changes = Changes()
_CHECKPOINTING = "megatron.training.checkpointing"
_BUFFER_SHAPING = (
    *("tensor_model_parallel_size", "expert_model_parallel_size", "expert_tensor_parallel_size"),
    *("pipeline_model_parallel_size", "virtual_pipeline_model_parallel_size", "hybrid_layer_pattern"),
    *("decoder_first_pipeline_num_layers", "decoder_last_pipeline_num_layers", "pipeline_model_parallel_layout"),
    *("account_for_embedding_in_pipeline_split", "account_for_loss_in_pipeline_split"),
)
"""Megatron's arguments that decide which parameters a rank's flat buffers hold."""


@changes.rewrite(
    f"{_CHECKPOINTING}:_load_global_dist_base_checkpoint", "dist_checkpointing.load", becomes="match_optimizer_state"
)
def match_optimizer_state(
    settings: Settings, request: dict[str, Any], checkpoint: str, *args: Any, **kwargs: Any
) -> dict[str, Any]:
    """Stock gives every rank the groups and step counts of rank 0's chain of optimizers, by position."""
    from megatron.core import dist_checkpointing
    from megatron.training.global_vars import get_run_config

    from yunmo_patches.mcore.checkpoints.optimizer_layout import load_by_meaning

    def load(sharded: dict[str, Any]) -> dict[str, Any]:
        return dist_checkpointing.load(sharded, checkpoint, *args, **kwargs)

    if "optimizer" not in request:
        return load(request)
    return load_by_meaning(
        load, request, checkpoint, may_change_rates=get_run_config().scheduler.override_opt_param_scheduler
    )


@changes.rewrite(
    f"{_CHECKPOINTING}:load_checkpoint",
    "print_rank_0(f'sharded_state_dict metadata loaded from the checkpoint: {sharded_sd_metadata}')",
    after="if restore_training_state and load_optim and optimizer is not None and not (release or finetune):\n"
    "    refuse_unfit_optimizer_state(saved.save_optim, sharded_sd_metadata, ckpt_args, args)",
    proof=False,
)
def refuse_unfit_optimizer_state(
    settings: Settings, has_state: bool, metadata: dict[str, Any] | None, saved: Namespace, current: Namespace
) -> None:
    """Stock ends in a traceback; or, if the flat buffers have the same sizes, gives weights one another's values."""
    from yunmo_patches.mcore.checkpoints.optimizer_layout import flat_buffers_error

    if not has_state:
        raise ConfigError(
            "The checkpoint was saved under --no-save-optim. Add --no-load-optim, which starts the optimizer and the "
            "learning-rate schedule afresh."
        )
    if (metadata or {}).get("distrib_optim_sharding_type") != "dp_reshardable":
        return
    changed = [
        f"{name.replace('_', '-')} was {getattr(saved, name)}"
        for name in _BUFFER_SHAPING
        if hasattr(saved, name)
        and str(getattr(saved, name)) != str(getattr(current, name))
        and (current.num_experts or not name.startswith("expert_"))
    ]
    if (was := getattr(saved, "tp_y", None)) != getattr(current, "tp_y", None):
        changed.append(f"tp-y was {was or 'not set'}")
    if changed:
        raise flat_buffers_error(", ".join(changed))


# Groups are matched by their rates. Two that have the same, as when --lr equals --decoupled-lr, would share one dict.
changes.rewrite(
    "megatron.core.optimizer.optimizer:MegatronOptimizer._filter_and_reorder_param_groups",
    "group = loaded_groups_map[key]",
    becomes="group = dict(loaded_groups_map[key])",
    proof=False,
    name="load_groups_with_equal_rates",
)


@changes.before(
    "megatron.core.dist_checkpointing.strategies.torch:_get_filesystem_reader", "cache_metadata", proof=False
)
def read_metadata_without_a_cache(arguments: dict[str, Any], settings: Settings) -> None:
    """Under `--ckpt-assume-constant-structure`, stock saves without nvidia-resiliency-ext, and loads only with it."""
    if arguments["cache_metadata"] and find_spec("nvidia_resiliency_ext") is None:
        arguments["cache_metadata"] = False


# --verify-integrity lists every file in the folder, also the marker that the launcher keeps there during a save.
_VALIDATION, _MARKER = "megatron.core.dist_checkpointing.validation", "verify_without_the_marker"
changes.rewrite(
    f"{_VALIDATION}:save_integrity_manifest",
    "entry.name != INTEGRITY_FNAME",
    becomes=f"entry.name not in (INTEGRITY_FNAME, {SAVING!r})",
    proof=False,
    name=_MARKER,
)
changes.rewrite(  # checkpoints of the first release list it
    f"{_VALIDATION}:_verify_integrity_manifest_impl",
    "mismatches = []",
    before=f"manifest.pop({SAVING!r}, None)",
    proof=False,
    name=_MARKER,
)


@changes.after("megatron.core.optimizer.optimizer:MegatronOptimizer.__init__", proof=False)
def give_sgd_a_state_to_load_into(optimizer: MegatronOptimizer, settings: Settings) -> None:
    from yunmo_patches.mcore.checkpoints.first_state import create_sgd_state

    if optimizer.init_state_fn is None and optimizer.config.optimizer == "sgd":
        optimizer.init_state_fn = None if optimizer.config.optimizer_cpu_offload else create_sgd_state


@changes.before(f"{_CHECKPOINTING}:save_checkpoint", "optimizer", proof=False)
def save_state_before_the_first_update(arguments: dict[str, Any], settings: Settings) -> None:
    """If every step so far was skipped, stock saves no moments, and the load then fails for want of them."""
    from yunmo_patches.mcore.checkpoints.first_state import create_missing_state

    if arguments["optimizer"] is not None:
        create_missing_state(arguments["optimizer"])
