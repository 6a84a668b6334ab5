"""MLA as Kimi-Linear has it: unrotated, with normalized latents."""

from typing import Any

import torch
from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding
from megatron.core.transformer.identity_op import IdentityOp
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from yunmo_megatron import ConfigError


class _NoRotary(nn.Module):
    """Gives a table that rotates no channels."""

    get_rotary_seq_len = RotaryEmbedding.get_rotary_seq_len

    def __init__(self, with_scale: bool) -> None:
        super().__init__()
        self.with_scale = with_scale

    def forward(self, length: int, offset: int = 0, packed_seq: bool = False) -> Tensor | tuple[Tensor, float]:
        table = torch.empty(length, 1, 1, 0)
        return (table, 1.0) if self.with_scale else table


def drop_rotary(mla: MLASelfAttention) -> None:
    if mla.config.apply_rope_fusion:
        raise ConfigError("MLA without rotary cannot use the fused rotary kernel. Add --no-rope-fusion.")
    mla.rotary_pos_emb = _NoRotary(with_scale=mla.config.rope_type == "yarn")


def normalize_latents(mla: MLASelfAttention, eps: float) -> None:
    config = mla.config
    for name, width in (("q_layernorm", config.q_lora_rank), ("kv_layernorm", config.kv_lora_rank)):
        if width is None:
            continue
        if config.qk_layernorm or not isinstance(getattr(mla, name), IdentityOp):
            raise ConfigError("model.mla_latent_norm_eps and --qk-layernorm both normalize MLA's latents. Drop one.")
        norm: Any = nn.RMSNorm(width, eps=eps)
        norm.weight.sequence_parallel = config.sequence_parallel
        setattr(mla, name, norm)
