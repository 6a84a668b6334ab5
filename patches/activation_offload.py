"""Keep checkpointed inputs in pinned host memory, and fetch them ahead of the backward pass."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from yunmo_megatron import Patch, Settings
from yunmo_patches import COMPLETE_CONFIG, MEGATRON, MODEL

patch = Patch("activation-offload", order=61, requires=["activation-checkpointing"], supports=MEGATRON, precedes=MODEL)


@patch.before(COMPLETE_CONFIG, "self", proof=False)
def checkpoint_pairs(arguments: dict[str, Any], settings: Settings) -> None:
    """In a hybrid stack a mixer and its MLP are two layers. One input for the pair halves the host memory."""
    config = arguments["self"]
    if config.recompute_granularity is None and config.is_hybrid_model and not config.mtp_num_layers:
        config.recompute_granularity, config.recompute_method, config.recompute_num_layers = ("full", "uniform", 2)
        settings.note("one input for each mixer and MLP")


@patch.wrap("megatron.core.activation_policy.recompute.recompute:checkpointed_forward", proof=False)
def end_each_pass(original: Callable[..., Any], settings: Settings, *args: Any, **kwargs: Any) -> Any:
    try:
        return original(*args, **kwargs)
    finally:
        _offload(settings).end_of_pass()


@patch.wrap("yunmo_megatron.memory.checkpoint:checkpoint")
def park_the_input(original: Callable[..., Any], settings: Settings, *args: Any, **kwargs: Any) -> Any:
    """The checkpoint saves its inputs under these hooks, and everything else under its own."""
    offload = _offload(settings)
    with offload.saving():
        result = original(*args, **kwargs)
    settings.metrics["offloaded_gib"] = offload.host_bytes / 2**30
    return result


def _offload(settings: Settings) -> Any:
    from yunmo_megatron.memory import HostOffload

    if "offload" not in settings.state:
        settings.state["offload"] = HostOffload()
    return settings.state["offload"]
