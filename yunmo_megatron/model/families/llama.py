"""Llama: grouped-query attention with rotary embeddings, and a dense MLP. It is Megatron's GPT model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar

from yunmo_megatron.model.families.decoder import decoder_config, decoder_flags, dense_mlp_links, gpt_links
from yunmo_megatron.model.families.family import Family, FlagReader, refuse_import
from yunmo_megatron.model.families.links import Link, prefixed, weight_links
from yunmo_megatron.model.families.rotary import older_rope_fields, rope_parameters, rotary_flags
from yunmo_megatron.model.families.windows import window_flags

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Llama(Family):
    """Also the base of families that differ from Llama only in their attention's biases, norms and window, or MLP."""

    model_type = "llama"
    name = "Llama"
    bias_fields: ClassVar[tuple[str, ...]] = "attention_bias", "mlp_bias"
    """Those of the two that transformers reads for this family."""

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        slides, stated = self.sliding_layers(config), getattr(config, "layer_types", None)
        if stated and list(stated) != layer_types(slides):
            refuse_import(f"these layer_types in {self.name}, whose sliding-window layers they do not decide")
        if self.has_bias(config, "attention_bias") != self.has_bias(config, "mlp_bias"):
            refuse_import("one of attention_bias and mlp_bias without the other")
        return decoder_flags(config) | {
            "num-layers": config.num_hidden_layers,
            "group-query-attention": True,
            "num-query-groups": config.num_key_value_heads,
            "kv-channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
            **rotary_flags(config.rope_parameters, config.max_position_embeddings),
            **window_flags(getattr(config, "sliding_window", None), slides),
            "disable-bias-linear": not self.has_bias(config, "mlp_bias"),
        }

    def has_bias(self, config: PreTrainedConfig, field: str) -> bool:
        return field in self.bias_fields and getattr(config, field)

    def sliding_layers(self, config: PreTrainedConfig) -> list[bool]:
        """For each layer, whether it attends only within `config.sliding_window`."""
        return [False] * config.num_hidden_layers

    def matches(self, values: Mapping[str, Any]) -> bool:
        return True  # the most general family: it is tried for any run that no other matches

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        flags.require("hybrid-layer-pattern", None, "")
        groups = flags["num-query-groups"]
        return decoder_config(flags) | {
            "num_hidden_layers": flags["num-layers"],
            "num_key_value_heads": groups if flags["group-query-attention"] else flags["num-attention-heads"],
            "head_dim": flags["kv-channels"],
            "rope_parameters": rope_parameters(flags),
            **self.attention_fields(flags),
        }

    def attention_fields(self, flags: FlagReader) -> dict[str, Any]:
        """The config's fields for the flags that add biases, norms on queries and keys, or a window."""
        biased = not flags["disable-bias-linear"]
        if flags["add-qkv-bias"] and not biased:
            flags.refuse("--add-qkv-bias together with --disable-bias-linear")
        return {"attention_bias": biased, "mlp_bias": biased}

    def other_spellings(self, config: PreTrainedConfig) -> dict[str, Any]:
        return older_rope_fields(config.rope_parameters)

    def links(self, config: PreTrainedConfig) -> list[Link]:
        attention = [
            Link("self_attention.linear_qkv.layer_norm_weight", ["input_layernorm.weight"]),
            *prefixed("self_attention.", "self_attn.", self.attention_links(config)),
        ]
        return gpt_links(config, [attention + self.mlp_links(config, i) for i in range(config.num_hidden_layers)])

    def attention_links(self, config: PreTrainedConfig) -> list[Link]:
        """The links of one layer's attention, relative to that module."""
        links = weight_links(linear_proj="o_proj")
        if not self.has_bias(config, "attention_bias"):
            return [*links, qkv_link(config, "weight")]
        return [*links, Link("linear_proj.bias", ["o_proj.bias"]), qkv_link(config, "weight"), qkv_link(config, "bias")]

    def mlp_links(self, config: PreTrainedConfig, index: int) -> list[Link]:
        """The links of the MLP of layer `index` and of the norm before it, relative to the layer."""
        return dense_mlp_links(biased=self.has_bias(config, "mlp_bias"))


def qkv_link(config: PreTrainedConfig, parameter: str) -> Link:
    """Megatron's fused projection: each query group's queries, key and value. `parameter` is "weight" or "bias"."""
    groups, names = config.num_key_value_heads, [f"{part}_proj.{parameter}" for part in "qkv"]
    return Link(f"linear_qkv.{parameter}", names, shares=(config.num_attention_heads // groups, 1, 1), blocks=groups)


def layer_types(slides: list[bool]) -> list[str]:
    """The config's field of that name, from whether each layer has a sliding window."""
    return ["sliding_attention" if own else "full_attention" for own in slides]
