"""Which layers can take a norm that also returns the residual."""

from megatron.core.transformer.transformer_layer import TransformerLayer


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
