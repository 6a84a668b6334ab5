"""Llama: grouped-query attention with rotary embeddings, and a dense MLP. It is Megatron's GPT model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.decoder import decoder_config, decoder_flags, decoder_links, dense_mlp_links
from yunmo_megatron.model.families.family import Family, FlagReader, refuse_import
from yunmo_megatron.model.families.links import Link, prefixed, stacked, weight_links

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_LLAMA3_SCALING = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
"""The parameters of Llama 3's rotary scaling that Megatron fixes. It has a flag only for the factor."""


class Llama(Family):
    """Also the base of families that differ from Llama only in their attention's biases and norms."""

    model_type = "llama"
    name = "Llama"

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        flags = decoder_flags(config) | {
            "num-layers": config.num_hidden_layers,
            "group-query-attention": True,
            "num-query-groups": config.num_key_value_heads,
            "kv-channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            **_rotary_flags(config.rope_parameters),
        }
        if "sliding_attention" in getattr(config, "layer_types", ()):
            refuse_import("sliding-window attention")
        biased = getattr(config, "attention_bias", False)
        if biased != getattr(config, "mlp_bias", False):
            refuse_import("one of attention_bias and mlp_bias without the other")
        return flags | {"disable-bias-linear": not biased}

    def matches(self, values: Mapping[str, Any]) -> bool:
        return True  # the most general family: it is tried for any run that no other matches

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        flags.require("hybrid-layer-pattern", None, "")
        groups = flags["num-query-groups"]
        return decoder_config(flags) | {
            "num_hidden_layers": flags["num-layers"],
            "num_key_value_heads": groups if flags["group-query-attention"] else flags["num-attention-heads"],
            "head_dim": flags["kv-channels"],
            "rope_parameters": _rope_parameters(flags),
            **self.bias_and_norm_fields(flags),
        }

    def bias_and_norm_fields(self, flags: FlagReader) -> dict[str, Any]:
        """The config's fields for the flags that add biases, or norms on queries and keys."""
        biased = not flags["disable-bias-linear"]
        if flags["add-qkv-bias"] and not biased:
            flags.refuse("--add-qkv-bias together with --disable-bias-linear")
        return {"attention_bias": biased, "mlp_bias": biased}

    def links(self, config: PreTrainedConfig) -> list[Link]:
        layer = [
            Link("self_attention.linear_qkv.layer_norm_weight", ["input_layernorm.weight"]),
            *prefixed("self_attention.", "self_attn.", self.attention_links(config)),
            *dense_mlp_links(config),
        ]
        layers, count = list[Link](), config.num_hidden_layers
        for index in range(count):
            layers += stacked(index, count, prefixed("decoder.layers.", f"model.layers.{index}.", layer))
        return decoder_links(config, layers, "final_layernorm")

    def attention_links(self, config: PreTrainedConfig) -> list[Link]:
        """The links of one layer's attention, relative to that module."""
        links = weight_links(linear_proj="o_proj")
        if not getattr(config, "attention_bias", False):
            return [*links, qkv_link(config, "weight")]
        return [*links, Link("linear_proj.bias", ["o_proj.bias"]), qkv_link(config, "weight"), qkv_link(config, "bias")]


def qkv_link(config: PreTrainedConfig, parameter: str) -> Link:
    """Megatron's fused projection: each query group's queries, key and value. `parameter` is "weight" or "bias"."""
    groups, names = config.num_key_value_heads, [f"{part}_proj.{parameter}" for part in "qkv"]
    return Link(f"linear_qkv.{parameter}", names, shares=(config.num_attention_heads // groups, 1, 1), blocks=groups)


def _rotary_flags(rope: Mapping[str, Any]) -> dict[str, Any]:
    scaled = rope["rope_type"] == "llama3" and all(rope[key] == value for key, value in _LLAMA3_SCALING.items())
    if rope["rope_type"] != "default" and not scaled:
        refuse_import(f"the rotary scaling {rope}")
    if rope.get("partial_rotary_factor", 1) != 1:
        refuse_import("partial_rotary_factor")
    if rope["rope_theta"] % 1:
        refuse_import("a rope_theta that is not a whole number")
    return {
        "position-embedding-type": "rope",
        "rotary-base": int(rope["rope_theta"]),
        "use-rope-scaling": scaled,
        "rope-scaling-factor": scaled and rope["factor"],
    }


def _rope_parameters(flags: FlagReader) -> dict[str, Any]:
    flags.require("position-embedding-type", "rope")
    rope, factor = {"rope_type": "default", "rope_theta": float(flags["rotary-base"])}, flags["rope-scaling-factor"]
    if flags["use-rope-scaling"]:
        rope |= {"rope_type": "llama3", "factor": factor, **_LLAMA3_SCALING}
    return rope
