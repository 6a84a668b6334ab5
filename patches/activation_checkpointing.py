"""Keep only each layer's input, and recompute the rest in the backward pass, non-reentrantly."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import ConfigError, Option, Patch, Settings
from yunmo_patches import COMPLETE_CONFIG, MEGATRON, MODEL
from yunmo_patches.checks.memory import estimate_recompute, kept_layers, recompute_conflict, recompute_problems

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer import MegatronModule

patch = Patch(
    "activation-checkpointing",
    order=60,
    requires=["compat"],
    supports=MEGATRON,
    precedes=MODEL,
    without_it="Only what Megatron's own flags ask for is recomputed, so activations need more memory.",
    enabled_by=lambda engine: engine.activation_checkpointing,
    engine_off={"activation_checkpointing": False},
    saves_memory={
        30: "--patch activation-checkpointing --set activation-checkpointing.keep_layers=0",
        31: "--set activation-checkpointing.keep_more_per_stage=0",
    },
    options={
        "keep_layers": Option(0, "Layers at the end of each (virtual) stage that keep their activations", minimum=0),
        "keep_more_per_stage": Option(0, "How many more each pipeline stage keeps than the one before", minimum=0),
        "by_segments": Option(True, "A mixer that goes by segments takes along the MLP that shares its checkpoint"),
    },
)
patch.check(recompute_problems)
patch.estimate(estimate_recompute)


@patch.before(COMPLETE_CONFIG, "self", proof=False)
def ask_for_full_recompute(arguments: dict[str, Any], settings: Settings) -> None:
    """Megatron's own loop then groups the layers into checkpoints. Explicit `--recompute-*` flags for it stand."""
    config = arguments["self"]
    if conflict := recompute_conflict(config):  # a config that was built without flags has had no check
        raise ConfigError(conflict)
    if config.recompute_granularity is None:
        config.recompute_granularity, config.recompute_method, config.recompute_num_layers = ("full", "uniform", 1)


@patch.rewrite(
    "megatron.core.activation_policy.recompute.recompute:checkpointed_forward",
    "precision_aware_checkpoint(cf, self.config, self.pg_collection.tp, *args, "
    "distribute_saved_activations=self.config.distribute_saved_activations)",
    becomes="checkpoint_non_reentrantly(self, range(start, end), cf, args, packed_seq_params)",
)
def checkpoint_non_reentrantly(
    settings: Settings,
    stack: MegatronModule,
    indices: range,
    function: Callable[..., Any],
    args: tuple[object, ...],
    packed: PackedSeqParams | None,
) -> Any:
    """`function(*args)` runs the layers of `stack` that have these `indices`."""
    from megatron.core.parallel_state import get_pipeline_model_parallel_rank

    from yunmo_patches.mcore.memory.recompute import checkpoint_layers
    from yunmo_patches.mcore.memory.segmented_layers import by_segments

    if indices.start >= len(stack.layers) - kept_layers(settings.options, get_pipeline_model_parallel_rank()):
        return function(*args)
    layers = [stack.layers[index] for index in indices]
    return checkpoint_layers(layers, by_segments(settings, packed, layers, function, args), args)


@patch.wrap("megatron.core.transformer.moe.moe_logging:MoEMetricsTracker.record", proof=False)
def log_router_losses_once(original: Callable[..., None], settings: Settings, *args: object, **kwargs: object) -> None:
    from yunmo_megatron.memory import is_recomputing

    if not is_recomputing():
        original(*args, **kwargs)
