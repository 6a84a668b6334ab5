"""A whole model's weights and FLOPs, summed over its layers. Each function may raise `CannotEstimate`."""

from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.layers import CannotEstimate, layer_kind

_OTHER_ARCHITECTURES = (
    "spec",
    "experimental-attention-variant",
    "heterogeneous-layers-config-path",
    "heterogeneous-layers-config-encoded-json",
    "moe-latent-size",
    "moe-shortcut-connection",
    "enable-mhc-connections",
    "wide-residual",
)
"""Flags under which a layer is not what its symbol says."""


def require_known_architecture(geometry: Geometry) -> None:
    for flag in _OTHER_ARCHITECTURES:
        if getattr(geometry.args, flag.replace("-", "_"), None):
            raise CannotEstimate(f"there is no formula for the layers of --{flag}")


def count_parameters(geometry: Geometry) -> int:
    """Matrices and embeddings, without multi-token prediction. Norms, biases and convolutions add a thousandth."""
    require_known_architecture(geometry)
    embeddings = geometry.vocabulary * geometry.hidden * (1 + geometry.args.untie_embeddings_and_output_weights)
    return _layer_weights(geometry, geometry.layers) + embeddings + position_weights(geometry)


def position_weights(geometry: Geometry) -> int:
    """Those of learned position embeddings, which tensor parallelism does not split."""
    args = geometry.args
    learned = args.position_embedding_type == "learned_absolute" and not args.use_rotary_position_embeddings
    return (args.max_position_embeddings or args.seq_length or 0) * geometry.hidden * learned


def count_mtp_parameters(geometry: Geometry) -> int:
    """What multi-token prediction adds: its layers, and at each depth a projection from twice the hidden size."""
    return _layer_weights(geometry, geometry.mtp_layers) + geometry.mtp_depth * 2 * geometry.hidden**2


def flops_per_token(geometry: Geometry, document_tokens: float) -> float:
    """Forward and backward, without recompute: six for each weight that a token meets, plus the mixing of tokens.

    Args:
        document_tokens: The length of the document that a token is in, as a mean over tokens.
    """
    require_known_architecture(geometry)
    kinds = list(map(layer_kind, geometry.layers))
    weights = sum(kind.weights(geometry) + kind.routed_weights(geometry)[1] for kind in kinds)
    mixing = 0.0
    for index, kind in enumerate(kinds):
        window = min(geometry.windows[index // geometry.symbols_per_layer] or document_tokens, document_tokens)
        # A document of this length has as many logits for each token as the window leaves.
        mixing += kind.mixing_flops(geometry, 2 * window - window**2 / max(1, document_tokens))
    return 6 * (weights + geometry.vocabulary * geometry.hidden) + mixing


def _layer_weights(geometry: Geometry, symbols: str) -> int:
    return sum(kind.weights(geometry) + kind.routed_weights(geometry)[0] for kind in map(layer_kind, symbols))
