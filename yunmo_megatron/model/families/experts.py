"""Mixtures of experts: which layers have them, the two kinds of router, and their tensors."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from yunmo_megatron.model.families.decoder import copy_to_config, copy_to_flags, per_layer_flag, swiglu_links
from yunmo_megatron.model.families.family import FlagReader, refuse_import
from yunmo_megatron.model.families.links import Link, prefixed, stacked, weight_links
from yunmo_megatron.model.geometry import per_layer_values

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

PROJECTIONS, MIXTRALS_PROJECTIONS = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")
"""The two ways in which files name an expert's gate, up and down projections."""
_SIGMOID_FIELDS = {
    "moe-router-topk": "num_experts_per_tok",
    "moe-ffn-hidden-size": "moe_intermediate_size",
    "moe-router-topk-scaling-factor": "routed_scaling_factor",
}
_GROUP_TOP_SCORES = 2
"""transformers ranks a group of experts by the sum of this many of its best scores."""


def expert_count(config: PreTrainedConfig) -> int:
    """The routed experts of a layer, which most configs answer to as `num_local_experts`."""
    return config.num_local_experts if hasattr(config, "num_local_experts") else config.num_experts


def is_sparse_in_qwen(config: PreTrainedConfig, index: int) -> bool:
    """Whether layer `index` has experts."""
    in_step = expert_count(config) > 0 and (index + 1) % config.decoder_sparse_step == 0
    return in_step and index not in config.mlp_only_layers


def sparse_layer_flags(sparse: Sequence[bool]) -> dict[str, Any]:
    """For a GPT model, of whose layers `sparse` says which have experts."""
    return {} if all(sparse) else {"moe-layer-freq": per_layer_flag(sparse)}


def sparse_layers_of(flags: FlagReader) -> list[bool]:
    """The inverse of `sparse_layer_flags`."""
    period, count = per_layer_values(flags["moe-layer-freq"]), flags["num-layers"]
    sparse = period if isinstance(period, list) else [index % period == 0 for index in range(count)]
    return [bool(own and flags["num-experts"]) for own in sparse]


def softmax_router_flags(config: PreTrainedConfig, width: int, renormalizes: bool) -> dict[str, Any]:
    """Mixtral's and Qwen's router. A softmax over the chosen logits is the softmax over all, renormalized.

    Args:
        width: The channels of an expert's inner layer.
    """
    if renormalizes and config.num_experts_per_tok == 1:
        refuse_import("num_experts_per_tok=1 with a renormalized score (norm_topk_prob), which is always 1")
    if config.output_router_logits and config.router_aux_loss_coef:
        refuse_import(
            "output_router_logits, whose balancing loss is taken over all layers together",
            "Add --set-config output_router_logits=false, and train with Megatron's --moe-aux-loss-coeff.",
        )
    return {
        "num-experts": expert_count(config),
        "moe-router-topk": config.num_experts_per_tok,
        "moe-ffn-hidden-size": width,
        "moe-router-pre-softmax": not renormalizes,
        "moe-router-dtype": "fp32",
    }


def softmax_router_config(flags: FlagReader) -> dict[str, Any]:
    """The inverse of `softmax_router_flags`, but for the experts' width and `--moe-router-pre-softmax`."""
    if not flags["num-experts"]:
        flags.refuse("a model without --num-experts")
    _check_choice_by_score(flags)
    flags.require("moe-router-score-function", "softmax")
    flags.require("moe-router-topk-scaling-factor", None, 1)
    flags.accept("moe-router-dtype")
    return {"num_local_experts": flags["num-experts"], "num_experts_per_tok": flags["moe-router-topk"]}


def sigmoid_router_flags(config: PreTrainedConfig) -> dict[str, Any]:
    """DeepSeek-V3's router (arXiv:2412.19437): sigmoid scores, a bias that only chooses, groups and shared experts."""
    grouped = _is_grouped(config)
    if not config.routed_scaling_factor:
        refuse_import(f"routed_scaling_factor={config.routed_scaling_factor}")
    return copy_to_flags(config, _SIGMOID_FIELDS) | {
        "num-experts": config.num_local_experts,
        "moe-shared-expert-intermediate-size": config.moe_intermediate_size * config.n_shared_experts,
        "moe-router-num-groups": grouped and config.n_group,
        "moe-router-group-topk": grouped and config.topk_group,
        "moe-router-score-function": "sigmoid",
        "moe-router-enable-expert-bias": True,
        "moe-router-load-balancing-type": "none",
        "moe-router-dtype": "fp32",
    }


def sigmoid_router_section(config: PreTrainedConfig) -> dict[str, Any]:
    """The keys of the `model` section that are needed where Megatron's own rules would route otherwise."""
    active, section = config.num_experts_per_tok, dict[str, Any]()
    if bool(config.norm_topk_prob) != (active > 1):
        section["moe_renormalize"] = bool(config.norm_topk_prob)
    if _is_grouped(config) and active // config.topk_group != _GROUP_TOP_SCORES:
        section["moe_group_top_scores"] = _GROUP_TOP_SCORES
    return section


def sigmoid_router_config(flags: FlagReader, model: Mapping[str, Any], count_field: str) -> dict[str, Any]:
    """The inverse of the two above. `count_field` is the family's name for the number of experts."""
    _check_choice_by_score(flags)
    flags.require("moe-router-score-function", "sigmoid")
    flags.accept("moe-router-dtype", "moe-router-enable-expert-bias")  # a router without a bias exports zeros
    flags.accept("moe-router-pre-softmax")  # Megatron reads it only for a softmax
    config = copy_to_config(flags, _SIGMOID_FIELDS | {"num-experts": count_field})
    shared, remainder = divmod(flags["moe-shared-expert-intermediate-size"] or 0, config["moe_intermediate_size"])
    if remainder:
        flags.refuse("a shared expert whose width is not a multiple of a routed expert's")
    active, groups = config["num_experts_per_tok"], flags["moe-router-num-groups"] or 1
    chosen_groups = flags["moe-router-group-topk"] or groups
    if chosen_groups == groups:  # all are chosen
        groups = chosen_groups = 1
    elif (model["moe_group_top_scores"] or active // chosen_groups) != _GROUP_TOP_SCORES:
        flags.refuse("expert groups that are not ranked by their two best scores (model.moe_group_top_scores)")
    return config | {
        "routed_scaling_factor": float(config["routed_scaling_factor"] or 1),
        "norm_topk_prob": active > 1 if model["moe_renormalize"] is None else model["moe_renormalize"],
        "n_shared_experts": shared,
        "n_group": groups,
        "topk_group": chosen_groups,
    }


def expert_links(config: PreTrainedConfig, module: str, projections: Sequence[str], *others: Link) -> list[Link]:
    """The links of a layer's experts, router and norm, relative to the layer.

    Args:
        module: transformers' name for the mixture.
        others: Further links within the mixture.
    """
    links, count = [Link("router.weight", ["gate.weight"]), *others], expert_count(config)
    for index in range(count):
        links += stacked(index, count, prefixed("experts.experts.", f"experts.{index}.", swiglu_links(*projections)))
    return weight_links(pre_mlp_layernorm="post_attention_layernorm") + prefixed("mlp.", f"{module}.", links)


def sigmoid_expert_links(config: PreTrainedConfig, module: str, projections: Sequence[str]) -> list[Link]:
    """`expert_links`, with the router's bias and the shared experts."""
    hidden, shared = config.hidden_size, prefixed("shared_experts.", "shared_experts.", swiglu_links())
    empty_shared_expert = {  # where the model has no shared expert, transformers builds one of width 0
        "shared_experts.gate_proj.weight": (0, hidden),
        "shared_experts.up_proj.weight": (0, hidden),
        "shared_experts.down_proj.weight": (hidden, 0),
    }
    bias = Link(
        "router.expert_bias",
        ["gate.e_score_correction_bias"],
        keeps_dtype=True,
        zeros_if_absent=(config.num_local_experts,),
        empty_tensors={} if config.n_shared_experts else empty_shared_expert,
    )
    return expert_links(config, module, projections, bias, *(shared if config.n_shared_experts else ()))


def in_mixtrals_names(name: str) -> str:
    """A tensor's name as Mixtral's files have it, from the name that transformers 5 has for it in memory."""
    name = re.sub(r"\.mlp\.(?=experts\.|gate\.|shared_experts\.)", ".block_sparse_moe.", name)
    for plain, own in zip(PROJECTIONS, MIXTRALS_PROJECTIONS, strict=True):
        name = re.sub(rf"(\.experts\.\d+\.){plain}", rf"\1{own}", name)
    return name


def _is_grouped(config: PreTrainedConfig) -> bool:
    return (config.topk_group or 1) < (config.n_group or 1)


def _check_choice_by_score(flags: FlagReader) -> None:
    """Sinkhorn's way of balancing also sets the experts' weights, in inference too."""
    if "sinkhorn" in flags["moe-router-load-balancing-type"]:
        flags.refuse("--moe-router-load-balancing-type sinkhorn")
