"""Kimi-Linear (arXiv:2510.26692): in each layer, KDA or MLA and then a dense MLP or a mixture of experts.

It is Megatron's hybrid model, where the mixer and the MLP count as a layer each. In `--hybrid-layer-pattern`,
`K` is KDA, `+` is MLA, `-` is a dense MLP and `E` is a mixture of experts.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.decoder import (
    copy_to_config,
    copy_to_flags,
    decoder_config,
    decoder_flags,
    decoder_links,
    dense_mlp_links,
    swiglu_links,
)
from yunmo_megatron.model.families.family import Family, FlagReader, refuse_import
from yunmo_megatron.model.families.links import Link, prefixed, stacked, weight_links

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MODEL_SECTIONS: dict[str, dict[str, object]] = {
    "K": {"kda_two_stage_gates": True},
    "+": {"mla_rotary": False, "mla_latent_norm_eps": 1e-6},
}
"""For each mixer, the settings of the `model` section that Kimi-Linear fixes."""
_MIXER_FIELDS = {
    "linear-num-key-heads": "linear_num_heads",
    "linear-num-value-heads": "linear_num_heads",
    "linear-key-head-dim": "linear_head_dim",
    "linear-value-head-dim": "linear_head_dim",
    "linear-conv-kernel-dim": "linear_conv_kernel_dim",
    "q-lora-rank": "q_lora_rank",
    "kv-lora-rank": "kv_lora_rank",
    "qk-head-dim": "qk_nope_head_dim",
    "qk-pos-emb-head-dim": "qk_rope_head_dim",
    "v-head-dim": "v_head_dim",
}
_EXPERT_FIELDS = {
    "num-experts": "num_local_experts",
    "moe-router-topk": "num_experts_per_tok",
    "moe-ffn-hidden-size": "moe_intermediate_size",
    "moe-router-topk-scaling-factor": "routed_scaling_factor",
}
_UNSUPPORTED_GROUPS = "expert groups unless each chosen group gives two experts"


class KimiLinear(Family):
    model_type = "kimi_linear"
    name = "Kimi-Linear"

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        flags = decoder_flags(config)
        if config.attention_bias:
            refuse_import("attention_bias in MLA")
        if config.num_key_value_heads != config.num_attention_heads:
            refuse_import("grouped-query MLA")
        pattern = "".join(
            ("+" if mixer == "full_attention" else "K") + ("E" if mlp == "sparse" else "-")
            for mixer, mlp in zip(config.layer_types, config.mlp_layer_types, strict=True)
        )
        return flags | {
            "hybrid-layer-pattern": pattern,
            **copy_to_flags(config, _MIXER_FIELDS),
            "rope-type": "rope",
            "position-embedding-type": "none",
            "disable-bias-linear": True,
            **(_expert_flags(config) if "E" in pattern else {}),
        }

    def to_model_section(self, config: PreTrainedConfig) -> dict[str, Any]:
        return _MODEL_SECTIONS["K"] | _MODEL_SECTIONS["+"]

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("hybrid-layer-pattern"))

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        config = decoder_config(flags)
        pattern = flags["hybrid-layer-pattern"].replace("|", "")
        if not re.fullmatch(r"([K+][-E])+", pattern):
            flags.refuse(f"the pattern {pattern}: each K or + must be followed by one - or E")
        for mixer, settings in _MODEL_SECTIONS.items():
            for key, fixed in settings.items():
                if mixer in pattern and model[key] != fixed:
                    flags.refuse(f"model.{key}={model[key]}; it has {fixed}")
        flags.require("disable-bias-linear", True)
        flags.require("position-embedding-type", "none")
        if "+" in pattern:
            flags.require("rope-type", "rope")
        if "K" in pattern:
            flags.require("linear-num-value-heads", flags["linear-num-key-heads"])
            flags.require("linear-value-head-dim", flags["linear-key-head-dim"])
        # The pattern gives the layers and their kinds, and no layer applies rotary embeddings.
        flags.accept("num-layers", "multi-latent-attention", "rotary-base", "rope-type")
        return config | {
            "num_hidden_layers": len(pattern) // 2,
            "num_key_value_heads": flags["num-attention-heads"],
            "layer_types": ["linear_attention" if mixer == "K" else "full_attention" for mixer in pattern[::2]],
            "mlp_layer_types": ["sparse" if mlp == "E" else "dense" for mlp in pattern[1::2]],
            **copy_to_config(flags, _MIXER_FIELDS),
            **(_expert_config(flags) if "E" in pattern else {}),
        }

    def links(self, config: PreTrainedConfig) -> list[Link]:
        layers = list[Link]()
        for index in range(config.num_hidden_layers):
            mixer = _mla_links(config) if config.layer_types[index] == "full_attention" else _kda_links()
            mixer = weight_links(input_layernorm="input_layernorm") + prefixed("self_attention.", "self_attn.", mixer)
            mlp = _expert_links(config) if config.mlp_layer_types[index] == "sparse" else dense_mlp_links(config)
            layers += prefixed(f"decoder.layers.{2 * index}.", f"model.layers.{index}.", mixer)
            layers += prefixed(f"decoder.layers.{2 * index + 1}.", f"model.layers.{index}.", mlp)
        return decoder_links(config, layers, "final_norm")

    def canonical_name(self, stored_name: str) -> str:
        # When transformers saves, it renames the dense MLPs to `block_sparse_moe` along with the experts.
        return re.sub(r"\.block_sparse_moe\.(?=(gate|up|down)_proj)", ".mlp.", stored_name)


def _expert_flags(config: PreTrainedConfig) -> dict[str, Any]:
    active, grouped = config.num_experts_per_tok, config.topk_group < config.n_group
    if config.norm_topk_prob != (active > 1):  # Megatron renormalizes the chosen scores exactly when there are several
        refuse_import(f"norm_topk_prob={config.norm_topk_prob} with {active} active experts")
    if grouped and active // config.topk_group != 2:
        refuse_import(_UNSUPPORTED_GROUPS)
    return copy_to_flags(config, _EXPERT_FIELDS) | {
        "moe-shared-expert-intermediate-size": config.moe_intermediate_size * config.n_shared_experts,
        "moe-router-num-groups": grouped and config.n_group,
        "moe-router-group-topk": grouped and config.topk_group,
        "moe-router-score-function": "sigmoid",
        "moe-router-enable-expert-bias": True,
        "moe-router-load-balancing-type": "none",
        "moe-router-dtype": "fp32",
    }


def _expert_config(flags: FlagReader) -> dict[str, Any]:
    flags.require("moe-router-score-function", "sigmoid")
    flags.accept("moe-router-dtype", "moe-router-enable-expert-bias")  # a router without a bias exports zeros
    config = copy_to_config(flags, _EXPERT_FIELDS)
    shared, remainder = divmod(flags["moe-shared-expert-intermediate-size"] or 0, config["moe_intermediate_size"])
    if remainder:
        flags.refuse("a shared expert whose width is not a multiple of a routed expert's")
    groups, chosen_groups = flags["moe-router-num-groups"] or 1, flags["moe-router-group-topk"] or 1
    if chosen_groups < groups and config["num_experts_per_tok"] // chosen_groups != 2:
        flags.refuse(_UNSUPPORTED_GROUPS)
    return config | {
        "routed_scaling_factor": config["routed_scaling_factor"] or 1.0,
        "norm_topk_prob": config["num_experts_per_tok"] > 1,
        "n_shared_experts": shared,
        "n_group": groups,
        "topk_group": chosen_groups,
    }


def _kda_links() -> list[Link]:
    links = weight_links(beta_proj="b_proj", out_norm="o_norm", out_proj="o_proj")
    links += weight_links(f_a_proj="f_a_proj", f_b_proj="f_b_proj", g_a_proj="g_a_proj", g_b_proj="g_b_proj")
    for part, letter in (("query", "q"), ("key", "k"), ("value", "v")):
        links.append(Link(f"in_proj.weight.{part}", [f"{letter}_proj.weight"]))
        links.append(Link(f"conv1d.weight.{part}", [f"{letter}_conv1d.weight"]))
    links.append(Link("A_log", ["A_log"], vector_view=(1, 1, -1, 1), keeps_dtype=True))
    links.append(Link("dt_bias", ["dt_bias"], keeps_dtype=True))
    return links


def _mla_links(config: PreTrainedConfig) -> list[Link]:
    links = weight_links(linear_kv_down_proj="kv_a_proj_with_mqa", kv_layernorm="kv_a_layernorm")
    links += weight_links(linear_kv_up_proj="kv_b_proj", linear_proj="o_proj")
    if config.q_lora_rank is None:
        return links + weight_links(linear_q_proj="q_proj")
    return links + weight_links(linear_q_down_proj="q_a_proj", q_layernorm="q_a_layernorm", linear_q_up_proj="q_b_proj")


def _expert_links(config: PreTrainedConfig) -> list[Link]:
    experts, hidden = config.num_local_experts, config.hidden_size
    empty_shared_expert = {  # where the model has no shared expert, transformers builds one of width 0
        "shared_experts.gate_proj.weight": (0, hidden),
        "shared_experts.up_proj.weight": (0, hidden),
        "shared_experts.down_proj.weight": (hidden, 0),
    }
    links = [
        Link("router.weight", ["gate.weight"], empty_tensors={} if config.n_shared_experts else empty_shared_expert),
        Link("router.expert_bias", ["gate.e_score_correction_bias"], keeps_dtype=True, zeros_if_absent=(experts,)),
    ]
    if config.n_shared_experts:
        links += prefixed("shared_experts.", "shared_experts.", swiglu_links())
    expert = swiglu_links(gate="w1", up="w3", down="w2")
    for index in range(experts):
        links += stacked(index, experts, prefixed("experts.experts.", f"experts.{index}.", expert))
    return weight_links(pre_mlp_layernorm="post_attention_layernorm") + prefixed("mlp.", "block_sparse_moe.", links)
