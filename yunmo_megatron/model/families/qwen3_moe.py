"""Qwen3-MoE (arXiv:2505.09388): Qwen3's attention, with experts in all layers or in some."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families import experts
from yunmo_megatron.model.families.family import FlagReader
from yunmo_megatron.model.families.links import Link
from yunmo_megatron.model.families.qwen import Qwen3
from yunmo_megatron.model.families.windows import uniform_window

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Qwen3Moe(Qwen3):
    model_type = "qwen3_moe"
    name = "Qwen3-MoE"
    carried_fields = (*Qwen3.carried_fields, "router_aux_loss_coef")

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        flags, sparse = (
            super().to_flags(config),
            [experts.is_sparse_in_qwen(config, i) for i in range(config.num_hidden_layers)],
        )
        if any(sparse):
            flags |= experts.softmax_router_flags(config, config.moe_intermediate_size, config.norm_topk_prob)
            flags |= experts.sparse_layer_flags(sparse)
        return flags

    def sliding_layers(self, config: PreTrainedConfig) -> list[bool]:
        return [config.sliding_window is not None] * config.num_hidden_layers

    def matches(self, values: Mapping[str, Any]) -> bool:
        return super().matches(values) and bool(values.get("num-experts"))

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        config = super().to_config(flags, model) | experts.softmax_router_config(flags)
        return config | {
            "moe_intermediate_size": flags["moe-ffn-hidden-size"],
            "norm_topk_prob": not flags["moe-router-pre-softmax"],
            "mlp_only_layers": [index for index, own in enumerate(experts.sparse_layers_of(flags)) if not own],
        }

    def window_fields(self, flags: FlagReader) -> dict[str, Any]:
        window = uniform_window(flags)
        return {"use_sliding_window": window is not None, "sliding_window": window}

    def other_spellings(self, config: PreTrainedConfig) -> dict[str, Any]:
        return super().other_spellings(config) | {"num_experts": config.num_local_experts}

    def mlp_links(self, config: PreTrainedConfig, index: int) -> list[Link]:
        if experts.is_sparse_in_qwen(config, index):
            return experts.expert_links(config, "mlp", experts.PROJECTIONS)
        return super().mlp_links(config, index)
