"""Megatron's core-attention interface over `FusedAttention`."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.extensions.transformer_engine import TEDotProductAttention
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import SelfAttentionSubmodules
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.multi_latent_attention import MLASelfAttentionSubmodules
from megatron.core.transformer.utils import is_layer_window_attention
from torch import Tensor, nn

from yunmo_megatron import ConfigError, Settings, hopper
from yunmo_megatron.attention import FusedAttention, MaxLogits
from yunmo_megatron.memory import is_recomputing
from yunmo_megatron.model.geometry import window_tokens
from yunmo_patches.checks.layers import STOCK_CORE_INSTEAD, missing_from_fused_core, why_te_core_stays
from yunmo_patches.mcore.packing import documents_of

type Submodules = SelfAttentionSubmodules | MLASelfAttentionSubmodules
CAUSAL = AttnMaskType.causal, AttnMaskType.padding_causal


def with_fused_core(submodules: Submodules, config: TransformerConfig, settings: Settings) -> Submodules:
    """The layer's spec with our core attention in place of Megatron's unfused one. Any other core stays."""
    core = submodules.core_attention
    if core is not DotProductAttention:
        if core not in (CoreAttention, _CoreOnTorchKernels):
            whose = "Transformer Engine's" if core is TEDotProductAttention else "the layer spec's own"
            settings.mark_idle("fused_core_attention", f"{whose} core attention stays")
        return submodules
    settings.mark_fired("fused_core_attention")
    fast = settings.device == "cuda" and config.params_dtype.itemsize == 2
    settings.note("cuDNN; FlashAttention for short documents" if fast else "PyTorch reference, in strips")
    if not settings.options["own_kernels"]:
        return dataclasses.replace(submodules, core_attention=_CoreOnTorchKernels)
    suits = config.kv_channels in (64, 128) and not config.multi_latent_attention
    if suits and not hopper.obstacle(torch.device(settings.device), config.params_dtype):
        settings.note("our Hopper kernels for large inputs")
    return dataclasses.replace(submodules, core_attention=CoreAttention)


def prefer_fused_core(arguments: dict[str, Any], settings: Settings) -> bool:
    """For a patch that builds on our core attention: ask for it in place of Transformer Engine's, where it can serve.

    The spec in an attention layer's constructor `arguments` then names Megatron's unfused core, which
    `with_fused_core` goes on to replace. Returns whether Transformer Engine's core stays.
    """
    if arguments["submodules"].core_attention is not TEDotProductAttention:
        return False
    causal = arguments["attn_mask_type"] in CAUSAL
    if reason := why_te_core_stays(arguments["config"]) if causal else "a mask that is not causal":
        settings.note(f"on Transformer Engine's core attention ({reason})")
        return True
    settings.note("our core attention in place of Transformer Engine's")
    arguments["submodules"] = dataclasses.replace(arguments["submodules"], core_attention=DotProductAttention)
    return False


class CoreAttention(nn.Module):
    """It has no weights. `ulysses` wraps its `attend`, and QK-Clip sets its `max_logits`."""

    own_kernels = True

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        **_: object,
    ) -> None:
        super().__init__()
        if missing := missing_from_fused_core(config):
            raise ConfigError(f"The fused core attention has no {missing}. {STOCK_CORE_INSTEAD}")
        self.config, self.attn_mask_type = config, attn_mask_type
        self.scale = softmax_scale
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        slides = is_layer_window_attention(config.window_size, config.window_attn_skip_freq, layer_number)
        self.window = window_tokens(config.window_size) if slides else None
        self.attend: nn.Module = FusedAttention(
            scale=self.scale, dropout=self.dropout, own_kernels=self.own_kernels, window=self.window
        )
        self.ranks = 1
        """The context-parallel ranks that `attend` spans."""
        self.max_logits: MaxLogits | None = None
        self.in_document: Callable[..., Tensor] | None = None
        """While the layer gets one segment of a long document: what attends in place of `attend`."""

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """`[s, b, h, d]` to `[s, b, h * dv]`; packed, `[t, h, d]` to `[t, h * dv]`."""
        if self.ranks != self.config.context_parallel_size:
            raise ConfigError("Context parallelism on our layers needs --patch ulysses.")
        causal = (attn_mask_type or self.attn_mask_type) in CAUSAL
        if self.window and not causal:
            raise ConfigError(f"The fused core attention has a window only under a causal mask. {STOCK_CORE_INSTEAD}")
        if attention_bias is not None or (attention_mask is not None and _hides_more(attention_mask, causal)):
            raise ConfigError(f"The fused core attention takes no bias, and no mask but causal. {STOCK_CORE_INSTEAD}")
        options: dict[str, Any] = {} if causal else {"causal": False}
        if self.max_logits is not None and self.training and not is_recomputing():
            options["max_logits"] = self.max_logits
        if self.in_document:
            return self.in_document(query, key, value, **options).flatten(2)
        if documents := documents_of(packed_seq_params):
            query, key, value = (tensor.unsqueeze(1) for tensor in (query, key, value))
        if self.dropout and self.training and not self.config.sequence_parallel:
            with tensor_parallel.get_cuda_rng_tracker().fork():  # each rank's heads draw their own
                out = self.attend(query, key, value, documents=documents, **options)
        else:
            out = self.attend(query, key, value, documents=documents, **options)
        return out.flatten(1 if documents else 2)


class _CoreOnTorchKernels(CoreAttention):
    own_kernels = False


def _hides_more(mask: Tensor, causal: bool) -> bool:
    """Whether a mask, True where hidden, hides something that the kernel would not."""
    square = causal and mask.shape[-1] == mask.shape[-2]
    return bool((mask.tril() if square else mask).any())
