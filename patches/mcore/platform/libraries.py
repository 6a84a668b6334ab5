"""Megatron's defaults that need Transformer Engine or apex, fitted to what is installed."""

from argparse import Namespace
from importlib.util import find_spec

from megatron.core.extensions.transformer_engine import HAVE_TE
from megatron.core.ops.norm.fused_layer_norm import HAVE_PERSIST_LAYER_NORM
from megatron.core.tensor_parallel import layers

from yunmo_megatron import ConfigError, Settings
from yunmo_patches.mcore.arguments import typed


def fit_arguments(args: Namespace, settings: Settings) -> None:
    if args.transformer_impl == "transformer_engine" and not (HAVE_TE and settings.device == "cuda"):
        if typed("transformer-impl"):
            raise ConfigError(
                "--transformer-impl transformer_engine needs a GPU and Transformer Engine. Install the extra "
                "[te], or drop the flag."
            )
        args.transformer_impl = "local"
        settings.note("local layers: no Transformer Engine")
    if args.transformer_impl != "local":
        args.gradient_accumulation_fusion &= layers._grad_accum_fusion_available
        return
    if args.qk_clip or args.log_max_attention_logit:
        raise ConfigError("Megatron's own QK-Clip and logit logging need Transformer Engine. Use --patch muonclip.")
    unavailable = {
        "apply_rope_fusion": not HAVE_TE,
        "masked_softmax_fusion": find_spec("scaled_masked_softmax_cuda") is None,
        "gradient_accumulation_fusion": not layers._grad_accum_fusion_available,
    }
    switched_off = [name for name, missing in unavailable.items() if missing and getattr(args, name)]
    for name in switched_off:
        setattr(args, name, False)
    if not args.no_persist_layer_norm and not (HAVE_PERSIST_LAYER_NORM and args.normalization == "LayerNorm"):
        args.no_persist_layer_norm = True
        switched_off.append("persist_layer_norm")
    if switched_off:
        settings.note(f"off: {', '.join(switched_off)}")
