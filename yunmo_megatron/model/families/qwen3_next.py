"""Qwen3-Next: in each layer, Gated DeltaNet or gated attention, and then a mixture of experts or a dense MLP.

It is Megatron's hybrid model, where the mixer and the MLP count as a layer each. In `--hybrid-layer-pattern`,
`G` is Gated DeltaNet, `*` is attention, `-` is a dense MLP and `E` is a mixture of experts.
"""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar

from yunmo_megatron.model.families import decoder, experts
from yunmo_megatron.model.families.family import Family, FlagReader, refuse_import, require_fields
from yunmo_megatron.model.families.links import Link, prefixed, weight_links
from yunmo_megatron.model.families.rotary import older_rope_fields, rope_parameters, rotary_flags

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_MIXERS = {"linear_attention": "G", "full_attention": "*"}
_MIXER_FIELDS = {
    "linear-num-key-heads": "linear_num_key_heads",
    "linear-num-value-heads": "linear_num_value_heads",
    "linear-key-head-dim": "linear_key_head_dim",
    "linear-value-head-dim": "linear_value_head_dim",
    "linear-conv-kernel-dim": "linear_conv_kernel_dim",
    "kv-channels": "head_dim",
}
_ATTENTION_FLAGS = "attention-output-gate", "qk-layernorm"
_SECTIONS = "query", "key", "value", "z", "beta", "alpha"
"""The parts of Gated DeltaNet's input projection, which Megatron's checkpoints hold under a key each."""


class Qwen3Next(Family):
    model_type = "qwen3_next"
    name = "Qwen3-Next"
    carried_fields = (*Family.carried_fields, "router_aux_loss_coef")
    pattern: ClassVar[str] = r"([G*][-E])+"
    """The hybrid patterns that it can express."""

    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        require_fields(config, {"attention_bias": False, "attn_output_gate": True})
        if unknown := set(config.layer_types) - _MIXERS.keys():
            refuse_import(f"the layer_types {sorted(unknown)}")
        layers = zip(config.layer_types, self.sparse_layers(config), strict=True)
        pattern = "".join(_MIXERS[mixer] + ("E" if sparse else "-") for mixer, sparse in layers)
        rope = dict(config.rope_parameters)
        share = rope.pop("partial_rotary_factor", 1.0)
        if not 0 < share <= 1 or (rotated := int(config.head_dim * share)) % 2 or not rotated:
            refuse_import(f"partial_rotary_factor={share}, which gives no even part of a head of {config.head_dim}")
        return decoder.decoder_flags(config) | {
            "hybrid-layer-pattern": pattern,
            **decoder.copy_to_flags(config, _MIXER_FIELDS),
            **dict.fromkeys((*_ATTENTION_FLAGS, "group-query-attention", "apply-layernorm-1p"), True),
            "num-query-groups": config.num_key_value_heads,
            **rotary_flags(rope, config.max_position_embeddings, hybrid=True),
            "rotary-percent": float(share),
            "disable-bias-linear": True,
            **(_expert_flags(config) if "E" in pattern else {}),
        }

    def sparse_layers(self, config: PreTrainedConfig) -> list[bool]:
        """For each layer, whether it has experts."""
        return [experts.is_sparse_in_qwen(config, index) for index in range(config.num_hidden_layers)]

    def to_model_section(self, config: PreTrainedConfig) -> dict[str, Any]:
        return {"gdn_plain_output_norm": True, "yarn_partial_rotary": config.rope_parameters["rope_type"] == "yarn"}

    def matches(self, values: Mapping[str, Any]) -> bool:
        return "G" in (values.get("hybrid-layer-pattern") or "")

    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        pattern, groups = flags["hybrid-layer-pattern"] or "", flags["num-query-groups"]
        if not re.fullmatch(self.pattern, pattern):
            flags.refuse(f"the pattern {pattern}, which is not of the form {self.pattern}")
        flags.require("disable-bias-linear", True)
        flags.accept("num-layers", *_ATTENTION_FLAGS)
        for flag in _ATTENTION_FLAGS if "*" in pattern else ():
            flags.require(flag, True)
        share, kinds = flags["rotary-percent"], {symbol: kind for kind, symbol in _MIXERS.items()}
        if flags["position-embedding-type"] == "yarn" and not model["yarn_partial_rotary"]:
            share = 1.0
        return decoder.decoder_config(flags) | {
            "num_hidden_layers": len(pattern) // 2,
            "layer_types": [kinds[mixer] for mixer in pattern[::2]],
            "num_key_value_heads": groups if flags["group-query-attention"] else flags["num-attention-heads"],
            **decoder.copy_to_config(flags, _MIXER_FIELDS),
            "rope_parameters": rope_parameters(flags, hybrid=True) | {"partial_rotary_factor": share},
            "partial_rotary_factor": share,
            **self.mlp_fields(flags, [mlp == "E" for mlp in pattern[1::2]]),
        }

    def mlp_fields(self, flags: FlagReader, sparse: Sequence[bool]) -> dict[str, Any]:
        """The config's fields for the experts, given which layers have them."""
        fields = {"mlp_only_layers": [index for index, own in enumerate(sparse) if not own]}
        if not any(sparse):
            return fields
        return fields | expert_fields(flags) | {"norm_topk_prob": not flags["moe-router-pre-softmax"]}

    def other_spellings(self, config: PreTrainedConfig) -> dict[str, Any]:
        rope = dict(config.rope_parameters)
        return {"partial_rotary_factor": rope.pop("partial_rotary_factor"), **older_rope_fields(rope)}

    def links(self, config: PreTrainedConfig) -> list[Link]:
        layers = list[Link]()
        for index, (kind, sparse) in enumerate(zip(config.layer_types, self.sparse_layers(config), strict=True)):
            mixer = _attention_links(config) if kind == "full_attention" else _delta_net_links()
            mlp = _expert_links(config) if sparse else decoder.dense_mlp_links()
            layers += prefixed(f"decoder.layers.{2 * index}.", f"model.layers.{index}.", mixer)
            layers += prefixed(f"decoder.layers.{2 * index + 1}.", f"model.layers.{index}.", mlp)
        links = decoder.decoder_links(config, layers, "final_norm")
        return [
            replace(
                link, zero_centred=link.names[0].endswith(("_norm.weight", "layernorm.weight", "model.norm.weight"))
            )
            for link in links
        ]

    def fused_tensors(self, config: PreTrainedConfig) -> list[Link]:
        keys = config.linear_num_key_heads * config.linear_key_head_dim
        values = config.linear_num_value_heads * config.linear_value_head_dim
        convolution = Link("conv1d.weight", [f"conv1d.{part}" for part in _SECTIONS[:3]], (keys, keys, values))
        projections = self.fused_projections(config, [keys, keys, values, values, 1, 1])
        query = Link("q_proj.weight", ["q_proj.query", "q_proj.gate"], (1, 1), config.num_attention_heads)
        found = list[Link]()
        for index, kind in enumerate(config.layer_types):
            own, module = (
                ([query], "self_attn") if kind == "full_attention" else ([convolution, *projections], "linear_attn")
            )
            found += prefixed(f"model.layers.{index}.{module}.", f"model.layers.{index}.{module}.", own)
        return found

    def fused_projections(self, config: PreTrainedConfig, shares: Sequence[int]) -> list[Link]:
        """How files store Gated DeltaNet's input projection, whose parts have these `shares` of the rows."""
        heads = config.linear_num_key_heads
        return [
            Link("in_proj_qkvz.weight", projection_parts()[:4], [share // heads for share in shares[:4]], heads),
            Link("in_proj_ba.weight", projection_parts()[4:], shares[4:], heads),
        ]


def projection_parts() -> list[str]:
    """The names that links give the parts of Gated DeltaNet's input projection."""
    return [f"in_proj.{part}" for part in _SECTIONS]


def expert_fields(flags: FlagReader) -> dict[str, Any]:
    """The inverse of `_expert_flags`, but for `--moe-router-pre-softmax`."""
    flags.require("moe-shared-expert-gate", True)
    if not flags["moe-shared-expert-intermediate-size"]:
        flags.refuse("experts without --moe-shared-expert-intermediate-size")
    fields = experts.softmax_router_config(flags)
    return {
        "num_experts": fields.pop("num_local_experts"),
        "moe_intermediate_size": flags["moe-ffn-hidden-size"],
        "shared_expert_intermediate_size": flags["moe-shared-expert-intermediate-size"],
    } | fields


def _expert_flags(config: PreTrainedConfig) -> dict[str, Any]:
    if config.shared_expert_intermediate_size < 1:
        refuse_import(f"shared_expert_intermediate_size={config.shared_expert_intermediate_size} with a gate")
    return experts.softmax_router_flags(
        config, config.moe_intermediate_size, getattr(config, "norm_topk_prob", True)
    ) | {
        "moe-shared-expert-intermediate-size": config.shared_expert_intermediate_size,
        "moe-shared-expert-gate": True,
    }


def _attention_links(config: PreTrainedConfig) -> list[Link]:
    groups, names = config.num_key_value_heads, ["q_proj.query", "q_proj.gate", "k_proj.weight", "v_proj.weight"]
    queries = config.num_attention_heads // groups
    links = weight_links(linear_proj="o_proj", q_layernorm="q_norm", k_layernorm="k_norm")
    links.append(Link("linear_qkv.weight", names, shares=(queries, queries, 1, 1), blocks=groups))
    norm = Link("self_attention.linear_qkv.layer_norm_weight", ["input_layernorm.weight"])
    return [norm, *prefixed("self_attention.", "self_attn.", links)]


def _delta_net_links() -> list[Link]:
    links = [Link(f"in_proj.weight.{part}", [f"in_proj.{part}"]) for part in _SECTIONS]
    links += [Link(f"conv1d.weight.{part}", [f"conv1d.{part}"]) for part in _SECTIONS[:3]]
    links += [Link(name, [name], keeps_dtype=True) for name in ("A_log", "dt_bias")]
    links += weight_links(out_norm="norm", out_proj="out_proj")
    norm = Link("self_attention.in_proj.layer_norm_weight", ["input_layernorm.weight"])
    return [norm, *prefixed("self_attention.", "linear_attn.", links)]


def _expert_links(config: PreTrainedConfig) -> list[Link]:
    shared = prefixed("shared_experts.", "shared_expert.", decoder.swiglu_links())
    gate = Link("shared_experts.gate_weight", ["shared_expert_gate.weight"])
    return experts.expert_links(config, "mlp", experts.PROJECTIONS, *shared, gate)
