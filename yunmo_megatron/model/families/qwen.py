"""Qwen2 and dense Qwen3, which differ from Llama only in their attention."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.family import FlagReader
from yunmo_megatron.model.families.links import Link, weight_links
from yunmo_megatron.model.families.llama import Llama, layer_types, qkv_link
from yunmo_megatron.model.families.windows import windows_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class _Qwen(Llama):
    """Any of its layers may have a sliding window."""

    def sliding_layers(self, config: PreTrainedConfig) -> list[bool]:
        return [kind == "sliding_attention" for kind in config.layer_types]

    def window_fields(self, flags: FlagReader) -> dict[str, Any]:
        window, slides = windows_of(flags)
        return {
            "use_sliding_window": window is not None,
            "sliding_window": window,
            "max_window_layers": [*slides, True].index(True),
            "layer_types": layer_types(slides),
        }


class Qwen2(_Qwen):
    """Llama with a bias on the query, key and value projections, and on no other."""

    model_type = "qwen2"
    name = "Qwen2"
    bias_fields = ()

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        return super().to_flags(config) | {"add-qkv-bias": True}

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("add-qkv-bias") and values.get("disable-bias-linear"))

    def attention_fields(self, flags: FlagReader) -> dict[str, Any]:
        flags.require("add-qkv-bias", True)
        flags.require("disable-bias-linear", True)
        return self.window_fields(flags)

    def attention_links(self, config: PreTrainedConfig) -> list[Link]:
        return [*super().attention_links(config), qkv_link(config, "bias")]


class Qwen3(_Qwen):
    """Llama with an RMSNorm on each head's queries and keys."""

    model_type = "qwen3"
    name = "Qwen3"
    bias_fields = ("attention_bias",)

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        return super().to_flags(config) | {"qk-layernorm": True}

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("qk-layernorm"))

    def attention_fields(self, flags: FlagReader) -> dict[str, Any]:
        flags.require("qk-layernorm", True)
        if flags["add-qkv-bias"] or not flags["disable-bias-linear"]:
            flags.refuse("--qk-layernorm together with biases")
        return self.window_fields(flags)

    def attention_links(self, config: PreTrainedConfig) -> list[Link]:
        return super().attention_links(config) + weight_links(q_layernorm="q_norm", k_layernorm="k_norm")
