"""Putting a transformer layer's large projections, and the norms before them, into FP8."""

import torch
from megatron.core.fp8_utils import is_first_last_bf16_layer
from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.transformer_layer import TransformerLayer

from yunmo_megatron import ConfigError, Settings, fp8
from yunmo_megatron.fp8.norm import DeferringRMSNorm
from yunmo_megatron.fp8.output_layer import Fp8OutputProducts
from yunmo_megatron.fused.norm import BranchRMSNorm
from yunmo_patches.checks.fp8 import gradient_format
from yunmo_patches.mcore.fp8.linears import IN_FP8
from yunmo_patches.mcore.norms import UNFUSED_RMS_NORMS, why_not_residual_in_norm

_LARGE_IN_KDA = "in_proj", "out_proj"
"""Its other projections are beta's and the low-rank gates'."""


def quantizer_of(settings: Settings) -> fp8.Quantizer:
    """The run's one quantizer. Under a script, the options are complete only once Megatron validates its flags."""
    if "quantizer" not in settings.state:
        options = settings.options
        recipe: fp8.Recipe = "blockwise" if options["recipe"] == "blockwise" else "tensorwise"
        if reason := fp8.obstacle(torch.device(settings.device), recipe):
            remedy = "Drop --patch fp8 to train in bf16"
            remedy += ", or use --fp8-recipe tensorwise" * (not fp8.obstacle(torch.device("cuda"), "tensorwise"))
            raise ConfigError(f"Patch 'fp8' cannot run its recipe {recipe} here: {reason}. {remedy}.")
        quantizer = settings.state["quantizer"] = fp8.Quantizer(
            recipe,
            gradient_format(options, settings.patches, settings.run),
            fast_input_gradients=options["fast_input_gradients"],
            call_cublaslt=options["call_cublaslt"],
        )
        settings.note(f"{recipe}, gradients in {'E5M2' if quantizer.gradient_format != quantizer.format else 'E4M3'}")
        if options["output_layer"]:
            settings.offer(Fp8OutputProducts(quantizer))
    return settings.state["quantizer"]


def stays_wide(layer: TransformerLayer) -> bool:
    if layer.is_mtp_layer:
        return bool(layer.config.keep_mtp_in_bf16)
    return is_first_last_bf16_layer(layer.config, layer.layer_number - 1)


def convert_projections(layer: TransformerLayer, settings: Settings) -> None:
    if layer.config.fp8 or layer.config.transformer_impl != "local":  # a config without flags has had no check
        raise ConfigError("Patch 'fp8' needs a config with transformer_impl='local' and fp8=None. Set those.")
    if stays_wide(layer):
        return
    for parent in layer.modules():
        for name, child in parent.named_children():
            if isinstance(parent, KimiDeltaAttention) and name not in _LARGE_IN_KDA:
                continue
            if type(child) in IN_FP8:
                IN_FP8[type(child)].adopt(child, quantizer_of(settings))
                settings.mark_fired("fp8_projections")
            elif isinstance(child, ColumnParallelLinear | RowParallelLinear) and type(child) not in IN_FP8.values():
                settings.note(f"not in FP8: each {type(child).__name__}")


def defer_norms(layer: TransformerLayer, settings: Settings) -> None:
    """Only where one projection alone reads the norm's output. A router or a gate needs it in bf16 anyway."""
    if stays_wide(layer):
        return
    if reason := why_not_residual_in_norm(layer):
        settings.mark_idle("norms_write_fp8", reason)
        return
    whole_mlp = type(layer.mlp) is MLP and not settings.engine.feed_forward_chunk_tokens
    for name, suits in (
        ("input_layernorm", type(layer.self_attention) is SelfAttention),
        ("pre_mlp_layernorm", whole_mlp),
    ):
        norm = getattr(layer, name)
        if suits and type(norm) in (*UNFUSED_RMS_NORMS, BranchRMSNorm):
            setattr(layer, name, DeferringRMSNorm.sharing(norm))
            setattr(layer, f"_{name}_returns_residual", True)
            settings.mark_fired("norms_write_fp8")
