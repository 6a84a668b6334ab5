"""KDA's forward pass: the one place where it is redirected to a path that another patch offers, and a repair."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import KDA

if TYPE_CHECKING:
    from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
    from torch import Tensor, nn

changes = Changes()


@changes.wrap(f"{KDA}.forward", proof=False)
def dispatch_kda(
    original: Callable[..., Any],
    settings: Settings,
    self: KimiDeltaAttention,
    hidden_states: Tensor,
    *args: object,
    **kwargs: object,
) -> Any:
    from yunmo_patches.mcore.kda import forward

    return forward(original, settings, self, hidden_states, args, kwargs)


@changes.wrap(f"{KDA}._proj", proof=False)
def keep_narrow_projections_wide(
    original: Callable[..., Any], settings: Settings, self: KimiDeltaAttention, proj: nn.Linear, x: Tensor
) -> Any:
    """An FP8 product needs widths that are multiples of 16, and beta's projection has one row for each head."""
    from megatron.core.fp8_utils import get_fp8_disabled_context

    if not self.config.fp8 or not any(size % 16 for size in proj.weight.shape):
        return original(self, proj, x)
    with get_fp8_disabled_context(self.config):
        return original(self, proj, x)
