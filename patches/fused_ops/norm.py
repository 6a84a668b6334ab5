"""RMSNorm on Liger's kernels, whose backward pass also adds the residual's gradient."""

from __future__ import annotations

from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings
from yunmo_patches import TRANSFORMER_LAYER

if TYPE_CHECKING:
    from megatron.core.transformer.transformer_layer import TransformerLayer

changes = Changes()
changes.uses("liger_kernel.ops.rms_norm:rms_norm_forward", "casting_mode", "row_mode")
changes.uses("liger_kernel.ops.fused_add_rms_norm:_fused_add_rms_norm_backward_kernel")


@changes.after(f"{TRANSFORMER_LAYER}.__init__", proof=False)
def residual_gradient_in_norm(layer: TransformerLayer, settings: Settings) -> None:
    from yunmo_megatron.fused.norm import BranchRMSNorm
    from yunmo_patches.mcore.norms import UNFUSED_RMS_NORMS, why_not_residual_in_norm

    if reason := why_not_residual_in_norm(layer):
        return settings.mark_idle("residual_gradient_in_norm", reason)
    for name in ("input_layernorm", "pre_mlp_layernorm"):
        if type(getattr(layer, name)) in UNFUSED_RMS_NORMS and not getattr(layer, f"_{name}_returns_residual"):
            setattr(layer, name, BranchRMSNorm.sharing(getattr(layer, name)))
            setattr(layer, f"_{name}_returns_residual", True)
    return None
