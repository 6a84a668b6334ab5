"""Keep only each layer's input, and recompute the rest in the backward pass, non-reentrantly."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

from yunmo_megatron import ConfigError, Option, Patch, Settings
from yunmo_patches import COMPLETE_CONFIG, MEGATRON, MODEL

patch = Patch(
    "activation-checkpointing",
    order=60,
    requires=["compat"],
    supports=MEGATRON,
    precedes=MODEL,
    enabled_by=lambda engine: engine.activation_checkpointing,
    engine_off={"activation_checkpointing": False},
    options={
        "keep_layers": Option(0, "Layers at the end of each stage that keep their activations", minimum=0),
        "by_segments": Option(True, "A mixer that goes by segments takes along the MLP that shares its checkpoint"),
    },
)
_RECOMPUTE = "megatron.core.activation_policy.recompute"


@patch.before(COMPLETE_CONFIG, "self", proof=False)
def ask_for_full_recompute(arguments: dict[str, Any], settings: Settings) -> None:
    """Megatron's own loop over layers then does the work. Explicit `--recompute-*` flags for it stand."""
    config = arguments["self"]
    if config.recompute_granularity == "selective" or config.fp8 or config.fp4 or config.distribute_saved_activations:
        raise ConfigError(
            "Selective recompute, FP8, FP4 and --distribute-saved-activations need Megatron's own checkpointing. "
            "Add --no-patch activation-checkpointing."
        )
    if config.recompute_granularity is None:
        config.recompute_granularity, config.recompute_method, config.recompute_num_layers = ("full", "uniform", 1)


@patch.wrap(f"{_RECOMPUTE}.recompute:checkpointed_forward", proof=False)
def keep_the_last_layers(original: Callable[..., Any], settings: Settings, self: Any, *args: Any, **kwargs: Any) -> Any:
    from yunmo_patches.mcore.memory.recompute import running
    from yunmo_patches.mcore.memory.segmented_layers import by_segments

    with running(
        self, settings.options["keep_layers"], partial(by_segments, settings, kwargs.get("packed_seq_params"))
    ):
        return original(self, *args, **kwargs)


@patch.wrap(f"{_RECOMPUTE}.checkpointing:precision_aware_checkpoint")
def checkpoint_non_reentrantly(
    original: Callable[..., Any],
    settings: Settings,
    function: Callable[..., Any],
    config: Any,
    tp_group: Any,
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    from yunmo_patches.mcore.memory.recompute import checkpoint_layers, in_a_stack

    if not in_a_stack():
        return original(function, config, tp_group, *args, **kwargs)
    return checkpoint_layers(function, *args)


@patch.wrap("megatron.core.transformer.moe.moe_logging:MoEMetricsTracker.record", proof=False)
def log_router_losses_once(original: Callable[..., None], settings: Settings, *args: Any, **kwargs: Any) -> None:
    from yunmo_megatron.memory import is_recomputing

    if not is_recomputing():
        original(*args, **kwargs)
