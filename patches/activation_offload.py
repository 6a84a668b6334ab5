"""Keep checkpointed inputs in pinned host memory, and fetch them ahead of the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Options, Patch, Settings
from yunmo_patches import COMPLETE_CONFIG, MEGATRON, MODEL

if TYPE_CHECKING:
    from yunmo_megatron.planning.stage import Stage

patch = Patch(
    "activation-offload",
    order=61,
    requires=["activation-checkpointing"],
    supports=MEGATRON,
    precedes=MODEL,
    saves_memory={50: "--patch activation-offload"},
)


@patch.estimate
def estimate_offload(stage: Stage, options: Options) -> None:
    geometry = stage.run.geometry
    stage.execution.offloads_inputs = True
    if geometry.hybrid and not geometry.mtp_depth and stage.run.args.recompute_granularity is None:
        stage.execution.layers_per_checkpoint = 2


@patch.before(COMPLETE_CONFIG, "self", proof=False)
def checkpoint_pairs(arguments: dict[str, Any], settings: Settings) -> None:
    """In a hybrid stack a mixer and its MLP are two layers. One input for the pair halves the host memory."""
    config = arguments["self"]
    if config.recompute_granularity is None and config.is_hybrid_model and not config.mtp_num_layers:
        config.recompute_granularity, config.recompute_method, config.recompute_num_layers = ("full", "uniform", 2)
        settings.note("one input for each mixer and MLP")


@patch.wrap(
    "megatron.core.activation_policy.recompute.recompute:checkpointed_forward", proof=False, name="offload_inputs"
)
def end_each_pass(original: Callable[..., Any], settings: Settings, *args: object, **kwargs: object) -> Any:
    from yunmo_megatron.memory import HostOffload

    try:
        return original(*args, **kwargs)
    finally:
        settings.store(HostOffload).end_of_pass()


@patch.wrap("yunmo_megatron.memory.checkpoint:checkpoint")
def offload_inputs(original: Callable[..., Any], settings: Settings, *args: object, **kwargs: object) -> Any:
    """A checkpoint saves its inputs under these saved-tensor hooks, and everything else under its own."""
    from yunmo_megatron.memory import HostOffload

    offload = settings.store(HostOffload)
    with offload.saving():
        result = original(*args, **kwargs)
    settings.metrics["offloaded_gib"] = offload.host_bytes / 2**30
    return result
