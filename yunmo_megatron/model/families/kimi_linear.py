"""Kimi-Linear (arXiv:2510.26692): in each layer, KDA or MLA and then a dense MLP or a mixture of experts.

It is Megatron's hybrid model, where the mixer and the MLP count as a layer each. In `--hybrid-layer-pattern`,
`K` is KDA, `+` is MLA, `-` is a dense MLP and `E` is a mixture of experts.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families import experts, mla
from yunmo_megatron.model.families.decoder import (
    copy_to_config,
    copy_to_flags,
    decoder_config,
    decoder_flags,
    decoder_links,
    dense_mlp_links,
)
from yunmo_megatron.model.families.family import Family, FlagReader, require_fields
from yunmo_megatron.model.families.links import Link, prefixed, weight_links

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MODEL_SECTIONS: dict[str, dict[str, object]] = {"K": {"kda_two_stage_gates": True}, "+": {"mla_rotary": False}}
"""For each mixer, the settings of the `model` section that Kimi-Linear fixes."""
_KDA_FIELDS = {
    "linear-num-key-heads": "linear_num_heads",
    "linear-num-value-heads": "linear_num_heads",
    "linear-key-head-dim": "linear_head_dim",
    "linear-value-head-dim": "linear_head_dim",
    "linear-conv-kernel-dim": "linear_conv_kernel_dim",
}
_FIXED_FIELDS = {"mla_use_nope": True, "moe_router_activation_func": "sigmoid", "use_grouped_topk": True}
"""Moonshot's own code and vLLM read these. transformers computes as if they had these values."""


class KimiLinear(Family):
    model_type = "kimi_linear"
    name = "Kimi-Linear"

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        require_fields(config, _FIXED_FIELDS)
        flags = decoder_flags(config) | mla.mla_flags(config)
        pattern = "".join(
            ("+" if mixer == "full_attention" else "K") + ("E" if mlp == "sparse" else "-")
            for mixer, mlp in zip(config.layer_types, config.mlp_layer_types, strict=True)
        )
        return flags | {
            "hybrid-layer-pattern": pattern,
            **copy_to_flags(config, _KDA_FIELDS),
            "rope-type": "rope",
            "position-embedding-type": "none",
            **(experts.sigmoid_router_flags(config) if "E" in pattern else {}),
        }

    def to_model_section(self, config: PreTrainedConfig) -> dict[str, Any]:
        router = experts.sigmoid_router_section(config) if "sparse" in config.mlp_layer_types else {}
        return _MODEL_SECTIONS["K"] | _MODEL_SECTIONS["+"] | {"mla_latent_norm_eps": mla.LATENT_NORM_EPS} | router

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("hybrid-layer-pattern"))

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        config = decoder_config(flags) | mla.mla_config(flags)
        pattern = (flags["hybrid-layer-pattern"] or "").replace("|", "")
        if not re.fullmatch(r"([K+][-E])+", pattern):
            flags.refuse(f"the pattern {pattern}: each K or + must be followed by one - or E")
        for mixer, settings in _MODEL_SECTIONS.items():
            for key, fixed in settings.items():
                if mixer in pattern and model[key] != fixed:
                    flags.refuse(f"model.{key}={model[key]}; it has {fixed}")
        flags.require("position-embedding-type", "none")
        if "+" in pattern:
            flags.require("rope-type", "rope")
            mla.check_latent_norms(flags, model)
        if "K" in pattern:
            flags.require("linear-num-value-heads", flags["linear-num-key-heads"])
            flags.require("linear-value-head-dim", flags["linear-key-head-dim"])
        # The pattern gives the layers and their kinds, and no layer applies rotary embeddings.
        flags.accept("num-layers", "rotary-base", "rope-type")
        return (
            config
            | {
                "num_hidden_layers": len(pattern) // 2,
                "tie_word_embeddings": False,  # transformers never ties this family's, so a tied one goes out twice
                "layer_types": ["linear_attention" if mixer == "K" else "full_attention" for mixer in pattern[::2]],
                "mlp_layer_types": ["sparse" if mlp == "E" else "dense" for mlp in pattern[1::2]],
                **copy_to_config(flags, _KDA_FIELDS),
                **(experts.sigmoid_router_config(flags, model, "num_local_experts") if "E" in pattern else {}),
            }
        )

    def other_spellings(self, config: PreTrainedConfig) -> dict[str, Any]:
        kinds = list(enumerate(config.layer_types, 1))
        linear_attention = {
            "head_dim": config.linear_head_dim,
            "num_heads": config.linear_num_heads,
            "short_conv_kernel_size": config.linear_conv_kernel_dim,
            "kda_layers": [number for number, kind in kinds if kind == "linear_attention"],
            "full_attn_layers": [number for number, kind in kinds if kind == "full_attention"],
        }
        renamed = {name: getattr(config, name) for pair in config.attribute_map.items() for name in pair}
        return renamed | _FIXED_FIELDS | {"linear_attn_config": linear_attention} | _expert_layer_fields(config)

    def links(self, config: PreTrainedConfig) -> list[Link]:
        layers = list[Link]()
        sparse = experts.sigmoid_expert_links(config, "block_sparse_moe", experts.MIXTRALS_PROJECTIONS)
        for index in range(config.num_hidden_layers):
            mixer = mla.mla_links(config) if config.layer_types[index] == "full_attention" else _kda_links()
            mixer = weight_links(input_layernorm="input_layernorm") + prefixed("self_attention.", "self_attn.", mixer)
            mlp = sparse if config.mlp_layer_types[index] == "sparse" else dense_mlp_links()
            layers += prefixed(f"decoder.layers.{2 * index}.", f"model.layers.{index}.", mixer)
            layers += prefixed(f"decoder.layers.{2 * index + 1}.", f"model.layers.{index}.", mlp)
        return decoder_links(config, layers, "final_norm")

    def canonical_name(self, stored_name: str) -> str:
        # When transformers saves, it renames the dense MLPs to `block_sparse_moe` along with the experts.
        return re.sub(r"\.block_sparse_moe\.(?=(gate|up|down)_proj)", ".mlp.", stored_name)


def _expert_layer_fields(config: PreTrainedConfig) -> dict[str, int]:
    """vLLM gives experts to each layer from a first one on whose index a period divides. Empty if none fits."""
    sparse = [kind == "sparse" for kind in config.mlp_layer_types]
    first = [*sparse, True].index(True)
    for period in range(1, len(sparse) + 1):
        if sparse == [index >= first and index % period == 0 for index in range(len(sparse))]:
            return {"first_k_dense_replace": first, "moe_layer_freq": period}
    return {}


def _kda_links() -> list[Link]:
    links = weight_links(beta_proj="b_proj", out_norm="o_norm", out_proj="o_proj")
    links += weight_links(f_a_proj="f_a_proj", f_b_proj="f_b_proj", g_a_proj="g_a_proj", g_b_proj="g_b_proj")
    for part, letter in (("query", "q"), ("key", "k"), ("value", "v")):
        links.append(Link(f"in_proj.weight.{part}", [f"{letter}_proj.weight"]))
        links.append(Link(f"conv1d.weight.{part}", [f"{letter}_conv1d.weight"]))
    links.append(Link("A_log", ["A_log"], vector_view=(1, 1, -1, 1), keeps_dtype=True))
    links.append(Link("dt_bias", ["dt_bias"], keeps_dtype=True))
    return links
