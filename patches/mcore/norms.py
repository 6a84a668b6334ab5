"""Norms on the residual stream: which layers can take one that also returns it, and what an fp32 stream needs."""

from megatron.core.transformer.transformer_layer import TransformerLayer
from torch import Tensor, nn

from yunmo_patches.mcore.zero_centred_norm import ZeroCentredRMSNorm

UNFUSED_RMS_NORMS = nn.RMSNorm, ZeroCentredRMSNorm


def why_not_residual_in_norm(layer: TransformerLayer) -> str | None:
    """Megatron supports such norms, but a subclass of its layers may route residuals otherwise."""
    for unsuited, reason in (
        (type(layer).__name__ not in ("TransformerLayer", "MoETransformerLayer", "MLPLayer"), "another kind of layer"),
        (layer.config.recompute_granularity == "selective", "selective recompute"),
        (layer.config.fp32_residual_connection, "an fp32 residual"),
        (layer.config.normalization != "RMSNorm", "not RMSNorm"),
    ):
        if unsuited:
            return reason
    return None


def to_weights_type(norm: nn.RMSNorm | nn.LayerNorm, given: tuple[Tensor]) -> Tensor:
    """A forward pre-hook."""
    return given[0].to(norm.weight.dtype)
