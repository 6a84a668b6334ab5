"""Show the launcher where the routers send tokens, and count a recomputed layer's auxiliary losses once."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job

if TYPE_CHECKING:
    from megatron.core.transformer.moe.router import TopKRouter

patch = Patch("launcher-routing", order=1000)
_MOE = "megatron.core.transformer.moe"
patch.uses(f"{_MOE}.router:TopKRouter._get_metric_layer_number")


@patch.wrap(f"{_MOE}.router:TopKRouter.routing")
def count_the_routed_tokens(
    original: Callable[..., Any], settings: Settings, self: TopKRouter, *args: object, **kwargs: object
) -> Any:
    """Megatron's own recompute runs a layer first without gradients; ours runs it with them both times."""
    import torch

    from yunmo_megatron.memory import is_recomputing

    _, routes = result = original(self, *args, **kwargs)
    if self.training and torch.is_grad_enabled() and not is_recomputing():
        Job.of(settings).on_routed(self._get_metric_layer_number(), routes)
    return result


@patch.wrap(f"{_MOE}.moe_logging:MoEMetricsTracker.record")
def log_no_recomputed_loss(original: Callable[..., None], settings: Settings, *args: object, **kwargs: object) -> None:
    from yunmo_megatron.memory import is_recomputing

    if not is_recomputing():
        original(*args, **kwargs)
