"""Multi-head latent attention, as DeepSeek-V3 and Kimi-Linear have it."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.decoder import copy_to_config, copy_to_flags
from yunmo_megatron.model.families.family import FlagReader, refuse_import
from yunmo_megatron.model.families.links import Link, weight_links

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

LATENT_NORM_EPS = 1e-6
"""transformers' norms of the latents have this epsilon, whatever `rms_norm_eps` is."""
_FIELDS = {
    "q-lora-rank": "q_lora_rank",
    "kv-lora-rank": "kv_lora_rank",
    "qk-head-dim": "qk_nope_head_dim",
    "qk-pos-emb-head-dim": "qk_rope_head_dim",
    "v-head-dim": "v_head_dim",
}


def mla_flags(config: PreTrainedConfig) -> dict[str, Any]:
    if config.attention_bias:
        refuse_import("attention_bias in MLA")
    if config.num_key_value_heads != config.num_attention_heads:
        refuse_import("grouped-query MLA (num_key_value_heads)")
    return copy_to_flags(config, _FIELDS) | {"disable-bias-linear": True}


def mla_config(flags: FlagReader) -> dict[str, Any]:
    """The inverse of `mla_flags`."""
    flags.require("disable-bias-linear", True)
    flags.accept("multi-latent-attention")
    return copy_to_config(flags, _FIELDS) | {"num_key_value_heads": flags["num-attention-heads"]}


def check_latent_norms(flags: FlagReader, model: Mapping[str, Any]) -> None:
    """They come from the `model` section, or from Megatron's `--qk-layernorm`."""
    if flags["qk-layernorm"]:
        if (eps := flags["attention-latent-norm-epsilon"] or flags["norm-epsilon"]) != LATENT_NORM_EPS:
            flags.refuse(f"--qk-layernorm with the epsilon {eps}; its latents' norms have {LATENT_NORM_EPS}")
    elif model["mla_latent_norm_eps"] != LATENT_NORM_EPS:
        flags.refuse(f"model.mla_latent_norm_eps={model['mla_latent_norm_eps']}; it has {LATENT_NORM_EPS}")


def mla_links(config: PreTrainedConfig) -> list[Link]:
    """The links of one layer's attention, relative to that module."""
    (keys,) = weight_links(linear_kv_down_proj="kv_a_proj_with_mqa")
    links = weight_links(kv_layernorm="kv_a_layernorm", linear_kv_up_proj="kv_b_proj", linear_proj="o_proj")
    if config.q_lora_rank is None:
        (queries,) = weight_links(linear_q_proj="q_proj")
    else:
        (queries,) = weight_links(linear_q_up_proj="q_b_proj")
        links += weight_links(linear_q_down_proj="q_a_proj", q_layernorm="q_a_layernorm")
    if not getattr(config, "rope_interleave", True):
        keys = replace(keys, row_order=_paired(config.kv_lora_rank, config.qk_rope_head_dim))
        queries = replace(queries, row_order=_paired(config.qk_nope_head_dim, config.qk_rope_head_dim))
    return [keys, queries, *links]


def _paired(plain: int, rotated: int) -> tuple[int, ...]:
    """Megatron's MLA rotates neighbours together. This order puts each channel beside its partner in the other half."""
    half = rotated // 2
    return (*range(plain), *(plain + pair + side for pair in range(half) for side in (0, half)))
