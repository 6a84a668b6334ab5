"""The one place where KDA's and GDN's forward passes are redirected to a path that a patch offers, and repairs."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import DELTA_LAYER, GDN, KDA

if TYPE_CHECKING:
    from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
    from torch import Tensor, nn

    from yunmo_patches.mcore.kda import Mixer

changes = Changes()
changes.uses("fla.utils:TRITON_ABOVE_3_7_1")
changes.uses("fla.utils:IS_NVIDIA_HOPPER")


@changes.wrap(f"{KDA}.forward", proof=False)
@changes.wrap(f"{GDN}.forward", proof=False)
def dispatch_kda(
    original: Callable[..., Any],
    settings: Settings,
    self: Mixer,
    hidden_states: Tensor,
    *args: object,
    **kwargs: object,
) -> Any:
    from yunmo_patches.mcore.kda import forward

    return forward(original, settings, self, hidden_states, args, kwargs)


@changes.after(f"{DELTA_LAYER}.__init__", proof=False)
def gdn_backward_on_hopper(mixer: Mixer, settings: Settings) -> None:
    """Before Triton 3.7.1, FLA's Gated DeltaNet raises an error in its first backward pass on Hopper."""
    from yunmo_megatron.kda.kernels import chunk_kda, fla_lacks_gdn

    if settings.device == "cuda" and getattr(mixer, "gdn_backend", None) == "fla" and fla_lacks_gdn():
        settings.mark_fired("gdn_backward_on_hopper")
        mixer.gated_delta_rule = chunk_kda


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
