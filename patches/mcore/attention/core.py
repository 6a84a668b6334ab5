"""Megatron's core-attention interface over `FusedAttention`."""

import dataclasses
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer.dot_product_attention import DotProductAttention
from megatron.core.transformer.enums import AttnMaskType
from torch import Tensor, nn

from yunmo_megatron import ConfigError, Settings, hopper
from yunmo_megatron.attention import FusedAttention, MaxLogits
from yunmo_megatron.memory import is_recomputing
from yunmo_patches.mcore.packing import documents_of

_STOCK_INSTEAD = "Use --no-patch attention-init, or Transformer Engine."


def with_fused_core(submodules: Any, config: Any, settings: Settings) -> Any:
    """Only Megatron's unfused core is swapped. Transformer Engine's, or a user's own, stays."""
    if submodules.core_attention is DotProductAttention:
        fast = settings.device == "cuda" and config.params_dtype.itemsize == 2
        settings.note("cuDNN; FlashAttention for short documents" if fast else "PyTorch reference, in strips")
        if not settings.options["own_kernels"]:
            return dataclasses.replace(submodules, core_attention=_CoreOnTorchKernels)
        if config.kv_channels == 64 and not hopper.obstacle(torch.device(settings.device), config.params_dtype):
            settings.note("our Hopper kernels for large unpacked batches")
        return dataclasses.replace(submodules, core_attention=CoreAttention)
    if submodules.core_attention not in (CoreAttention, _CoreOnTorchKernels):
        settings.note("the layer spec's own core attention stays")
    return submodules


class CoreAttention(nn.Module):
    """Has no weights. Other patches build on its `attend` and `max_logits`."""

    own_kernels = True

    def __init__(
        self,
        config: Any,
        layer_number: int,
        attn_mask_type: AttnMaskType,
        attention_type: str,
        attention_dropout: float | None = None,
        softmax_scale: float | None = None,
        **_: Any,
    ) -> None:
        super().__init__()
        for asked, flag in (
            (config.window_size is not None, "--window-size"),
            (config.attn_logit_softcapping is not None, "logit soft-capping"),
            (config.softmax_type != "vanilla", f"--softmax-type {config.softmax_type}"),
        ):
            if asked:
                raise ConfigError(f"The fused core attention has no {flag}. {_STOCK_INSTEAD}")
        self.config, self.attn_mask_type = config, attn_mask_type
        self.scale = softmax_scale
        self.dropout = config.attention_dropout if attention_dropout is None else attention_dropout
        self.attend: nn.Module = FusedAttention(scale=self.scale, dropout=self.dropout, own_kernels=self.own_kernels)
        self.ranks = 1
        """The context-parallel ranks that `attend` spans."""
        self.max_logits: MaxLogits | None = None

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: Any = None,
    ) -> Tensor:
        """`[s, b, h, d]` to `[s, b, h * dv]`; packed, `[t, h, d]` to `[t, h * dv]`."""
        if self.ranks != self.config.context_parallel_size:
            raise ConfigError("Context parallelism without Transformer Engine needs --patch ulysses.")
        causal = (attn_mask_type or self.attn_mask_type) in (AttnMaskType.causal, AttnMaskType.padding_causal)
        if attention_bias is not None or (attention_mask is not None and _hides_more(attention_mask, causal)):
            raise ConfigError(f"The fused core attention takes no bias, and no mask but causal. {_STOCK_INSTEAD}")
        options: dict[str, Any] = {} if causal else {"causal": False}
        if self.max_logits is not None and self.training and not is_recomputing():
            options["max_logits"] = self.max_logits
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
