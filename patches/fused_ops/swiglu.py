"""On Hopper, a dense MLP's SwiGLU runs inside its matrix products."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import MLP

if TYPE_CHECKING:
    from megatron.core.transformer import mlp
    from torch import Tensor

changes = Changes()


@changes.wrap(f"{MLP}.forward", proof=False)
def swiglu_in_products(
    original: Callable[..., Any],
    settings: Settings,
    self: mlp.MLP,
    hidden_states: Tensor,
    per_token_scale: Tensor | None = None,
    **kwargs: object,
) -> Any:
    from megatron.core.utils import ensure_params_ready

    from yunmo_patches.mcore.feed_forward.swiglu import why_not_in_products

    if per_token_scale is not None or hidden_states.numel() == 0:  # a routed expert
        return original(self, hidden_states, per_token_scale, **kwargs)
    if reason := why_not_in_products(self, hidden_states, settings):
        settings.mark_idle("swiglu_in_products", reason)
        return original(self, hidden_states, per_token_scale, **kwargs)
    from yunmo_megatron.hopper.swiglu import swiglu_block

    settings.mark_fired("swiglu_in_products")
    settings.note("SwiGLU inside the products")
    weights = self.linear_fc1.weight, self.linear_fc2.weight
    ensure_params_ready(weights)
    return swiglu_block(hidden_states, *weights), None
