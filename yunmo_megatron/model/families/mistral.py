"""Mistral (arXiv:2310.06825) and Mixtral (arXiv:2401.04088): Llama with a sliding window, and then with experts."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families import experts
from yunmo_megatron.model.families.family import FlagReader, refuse_import
from yunmo_megatron.model.families.links import Link
from yunmo_megatron.model.families.llama import Llama
from yunmo_megatron.model.families.windows import uniform_window

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Mistral(Llama):
    model_type = "mistral"
    name = "Mistral"
    bias_fields = ()

    def sliding_layers(self, config: PreTrainedConfig) -> list[bool]:
        return [config.sliding_window is not None] * config.num_hidden_layers

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("window-size"))

    def attention_fields(self, flags: FlagReader) -> dict[str, Any]:
        flags.require("disable-bias-linear", True)
        return {"sliding_window": uniform_window(flags)}


class Mixtral(Mistral):
    model_type = "mixtral"
    name = "Mixtral"
    carried_fields = (*Mistral.carried_fields, "router_aux_loss_coef")

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        if config.router_jitter_noise:
            refuse_import(
                "router_jitter_noise, which also moves the experts' input",
                "Add --set-config router_jitter_noise=0.0. Megatron's --moe-input-jitter-eps moves only the router's.",
            )
        return super().to_flags(config) | experts.softmax_router_flags(config, config.intermediate_size, True)

    def matches(self, values: Mapping[str, Any]) -> bool:
        return bool(values.get("num-experts"))

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        config = super().to_config(flags, model) | experts.softmax_router_config(flags)
        if not all(experts.sparse_layers_of(flags)):
            flags.refuse("--moe-layer-freq: layers without experts")
        return config | {"intermediate_size": flags["moe-ffn-hidden-size"]}

    def mlp_links(self, config: PreTrainedConfig, index: int) -> list[Link]:
        return experts.expert_links(config, "block_sparse_moe", experts.MIXTRALS_PROJECTIONS)

    def canonical_name(self, stored_name: str) -> str:
        return experts.in_mixtrals_names(stored_name)
