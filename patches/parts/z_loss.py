"""The z-loss on whole logits: for heads that the fused loss does not serve, and as that loss's reference."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from megatron.core.models.common.language_module.language_module import LanguageModule
    from torch import Tensor

changes = Changes()
_LOSS = "megatron.core.models.common.language_module.language_module:LanguageModule.compute_language_model_loss"


@changes.wrap(_LOSS, proof=False)
def add_z_loss(
    original: Callable[..., Any],
    settings: Settings,
    self: LanguageModule,
    labels: Tensor,
    logits: Tensor,
    *args: object,
    **kwargs: object,
) -> Any:
    from yunmo_patches.mcore.loss import squared_log_sum_exp, z_loss_weight

    if not (weight := z_loss_weight(self, settings)):
        return original(self, labels, logits, *args, **kwargs)
    settings.mark_fired("add_z_loss")
    term = weight * squared_log_sum_exp(self, logits) * (labels >= 0)  # first, since Megatron overwrites the logits
    result = original(self, labels, logits, *args, **kwargs)
    return (result[0] + term, *result[1:]) if isinstance(result, tuple) else result + term
