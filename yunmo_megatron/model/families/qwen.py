"""Qwen2 and dense Qwen3, which differ from Llama only in their attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.family import FlagReader
from yunmo_megatron.model.families.links import Link, weight_links
from yunmo_megatron.model.families.llama import Llama, qkv_link

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Qwen2(Llama):
    """Llama with a bias on the query, key and value projections, and on no other."""

    model_type = "qwen2"
    name = "Qwen2"

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        return super().to_flags(config) | {"add-qkv-bias": True}

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("add-qkv-bias") and values.get("disable-bias-linear"))

    def bias_and_norm_fields(self, flags: FlagReader) -> dict[str, Any]:
        flags.require("add-qkv-bias", True)
        flags.require("disable-bias-linear", True)
        return {}

    def attention_links(self, config: PreTrainedConfig) -> list[Link]:
        links, bias = super().attention_links(config), qkv_link(config, "bias")
        return links if bias in links else [*links, bias]


class Qwen3(Llama):
    """Llama with an RMSNorm on each head's queries and keys."""

    model_type = "qwen3"
    name = "Qwen3"

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        return super().to_flags(config) | {"qk-layernorm": True}

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("qk-layernorm"))

    def bias_and_norm_fields(self, flags: FlagReader) -> dict[str, Any]:
        flags.require("qk-layernorm", True)
        if flags["add-qkv-bias"] or not flags["disable-bias-linear"]:
            flags.refuse("--qk-layernorm together with biases")
        return {}

    def attention_links(self, config: PreTrainedConfig) -> list[Link]:
        return super().attention_links(config) + weight_links(q_layernorm="q_norm", k_layernorm="k_norm")
