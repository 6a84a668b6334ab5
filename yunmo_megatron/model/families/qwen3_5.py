"""Qwen3.5's text model, dense or with experts: Qwen3-Next with its projections stored apart.

It is published inside a model that also sees images. For text alone, that model's three rotary axes are one.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.family import Family, FlagReader
from yunmo_megatron.model.families.links import Link
from yunmo_megatron.model.families.qwen3_next import Qwen3Next, expert_fields, projection_parts

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_OUTER_FIELDS = "tie_word_embeddings", "quantization_config", "bos_token_id", "eos_token_id", "pad_token_id"
"""Fields of the whole model's config that hold for its text model too. The whole model decides on tying."""


class Qwen3_5(Qwen3Next):
    model_type = "qwen3_5_text"
    other_model_types = ("qwen3_5",)
    name = "Qwen3.5"
    carried_fields = Family.carried_fields
    pattern = r"([G*]-)+"

    def text_fields(self, content: Mapping[str, Any]) -> dict[str, Any]:
        if content["model_type"] == self.model_type:
            return dict(content)
        text = content["text_config"]
        outer = {name: content[name] for name in _OUTER_FIELDS if content.get(name) is not None}
        return text | {
            name: own for name, own in outer.items() if name == "tie_word_embeddings" or text.get(name) is None
        }

    def sparse_layers(self, config: PreTrainedConfig) -> list[bool]:
        return [False] * config.num_hidden_layers

    def matches(self, values: Mapping[str, Any]) -> bool:
        return super().matches(values) and "E" not in values["hybrid-layer-pattern"]

    def mlp_fields(self, flags: FlagReader, sparse: Sequence[bool]) -> dict[str, Any]:
        return {}

    def fused_projections(self, config: PreTrainedConfig, shares: Sequence[int]) -> list[Link]:
        parts = projection_parts()
        apart = [Link(f"in_proj_{letter}.weight", [part]) for letter, part in zip("zba", parts[3:], strict=True)]
        return [Link("in_proj_qkv.weight", parts[:3], shares[:3]), *apart]

    def canonical_name(self, stored_name: str) -> str:
        return re.sub(r"^model\.language_model\.", "model.", stored_name)

    def is_of_vision_tower(self, name: str) -> bool:
        return name.startswith("model.visual.")


class Qwen3_5Moe(Qwen3_5):
    model_type = "qwen3_5_moe_text"
    other_model_types = ("qwen3_5_moe",)
    name = "Qwen3.5-MoE"
    carried_fields = Qwen3Next.carried_fields
    pattern = r"([G*]E)+"

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        """It always renormalizes, and has no dense MLP, whatever else its config says."""
        return super().to_flags(config) | {"moe-router-pre-softmax": False, "ffn-hidden-size": None}

    def sparse_layers(self, config: PreTrainedConfig) -> list[bool]:
        return [True] * config.num_hidden_layers

    def matches(self, values: Mapping[str, Any]) -> bool:
        return False  # its flags are Qwen3-Next's, so only a model that came in as this one goes out as it

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        return {
            field: value for field, value in super().to_config(flags, model).items() if field != "intermediate_size"
        }

    def mlp_fields(self, flags: FlagReader, sparse: Sequence[bool]) -> dict[str, Any]:
        flags.require("moe-router-pre-softmax", False, None)
        return expert_fields(flags)
