"""DeepSeek-V3 (arXiv:2412.19437), and Kimi-K2: MLA in each layer, a dense MLP in the first few, and then experts."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families import experts, mla, rotary
from yunmo_megatron.model.families.decoder import decoder_config, decoder_flags, dense_mlp_links, gpt_links
from yunmo_megatron.model.families.family import Family, FlagReader, require_fields
from yunmo_megatron.model.families.links import Link, prefixed, weight_links

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_FIXED_FIELDS = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""DeepSeek's own code and vLLM read these. transformers computes as if they had these values."""


class DeepseekV3(Family):
    model_type = "deepseek_v3"
    other_model_types = ("kimi_k2",)
    name = "DeepSeek-V3"
    carried_fields = (*Family.carried_fields, "rope_interleave")

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        require_fields(config, _FIXED_FIELDS)
        flags = decoder_flags(config) | mla.mla_flags(config)
        flags |= {"num-layers": config.num_hidden_layers, "multi-latent-attention": True}
        flags |= rotary.mla_rotary_flags(config.rope_parameters, config.max_position_embeddings)
        if any(sparse := _sparse_layers(config)):
            flags |= experts.sigmoid_router_flags(config) | experts.sparse_layer_flags(sparse)
        return flags

    def to_model_section(self, config: PreTrainedConfig) -> dict[str, Any]:
        betas = {f"mla_yarn_{key}": value for key, value in rotary.yarn_betas(config.rope_parameters).items()}
        router = experts.sigmoid_router_section(config) if any(_sparse_layers(config)) else {}
        return {"mla_latent_norm_eps": mla.LATENT_NORM_EPS} | betas | router

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("multi-latent-attention"))

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        flags.require("hybrid-layer-pattern", None, "")
        flags.require("multi-latent-attention", True)
        flags.accept("kv-channels")  # MLA's heads have widths of their own
        if not model["mla_rotary"]:
            flags.refuse("model.mla_rotary=False")
        mla.check_latent_norms(flags, model)
        sparse = experts.sparse_layers_of(flags)
        if sparse != sorted(sparse):
            flags.refuse("--moe-layer-freq: a dense layer after one with experts")
        return (decoder_config(flags) | mla.mla_config(flags)) | {
            "num_hidden_layers": len(sparse),
            "first_k_dense_replace": sparse.count(False),
            "num_mtp_layers": 0,
            "rope_parameters": rotary.mla_rope_parameters(flags, model),
            **(experts.sigmoid_router_config(flags, model, "n_routed_experts") if any(sparse) else {}),
        }

    def other_spellings(self, config: PreTrainedConfig) -> dict[str, Any]:
        return rotary.older_rope_fields(config.rope_parameters) | _FIXED_FIELDS | {"num_nextn_predict_layers": 0}

    def links(self, config: PreTrainedConfig) -> list[Link]:
        attention = weight_links(input_layernorm="input_layernorm")
        attention += prefixed("self_attention.", "self_attn.", mla.mla_links(config))
        mlps = dense_mlp_links(), experts.sigmoid_expert_links(config, "mlp", experts.PROJECTIONS)
        return gpt_links(config, [attention + mlps[sparse] for sparse in _sparse_layers(config)])

    def is_of_prediction_head(self, config: PreTrainedConfig, name: str) -> bool:
        layer = re.match(r"model\.layers\.(\d+)\.", name)  # the files number its layers on from the model's
        return layer is not None and 0 <= int(layer[1]) - config.num_hidden_layers < config.num_mtp_layers


def _sparse_layers(config: PreTrainedConfig) -> list[bool]:
    return [index >= config.first_k_dense_replace for index in range(config.num_hidden_layers)]
