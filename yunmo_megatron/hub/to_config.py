"""From Megatron's flags to a transformers config. A flag that the config cannot express is refused."""

import re
from collections.abc import Collection, Mapping
from typing import Any

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.from_config import EXPERT_FIELDS, KIMI_FIELDS, KIMI_GEOMETRY, LLAMA3_SCALING, SHARED_FIELDS


class _Flags(dict[str, Any]):
    """Notes which flags were read."""

    def __init__(self, values: Mapping[str, Any]) -> None:
        super().__init__(values)
        self.read: set[str] = set()

    def __getitem__(self, flag: str) -> Any:
        self.read.add(flag)
        return self.get(flag)

    def need(self, flag: str, *allowed: Any) -> None:
        if self[flag] not in allowed:
            raise _refusal(f"a model without --{flag}" if allowed == (True,) else f"--{flag} {self[flag]}")


def config_of(values: Mapping[str, Any], model: Mapping[str, Any], shaping: Collection[str]) -> dict[str, Any]:
    """The arguments of `AutoConfig.for_model`.

    Args:
        values: Every flag's value, with the defaults filled in.
        shaping: The flags that the run set and that shape the function which the model computes.
    """
    flags = _Flags(values)
    flags.need("normalization", "RMSNorm")
    flags.need("swiglu", True)
    config = {field: flags[flag] for flag, field in SHARED_FIELDS.items()}
    config["tie_word_embeddings"] = not flags["untie-embeddings-and-output-weights"]
    config |= _kimi_linear(flags, model) if flags["hybrid-layer-pattern"] else _llama(flags)
    if unread := sorted(set(shaping) - flags.read):
        raise _refusal(f"--{unread[0]}")
    return config


def _llama(flags: _Flags) -> dict[str, Any]:
    flags.need("position-embedding-type", "rope")
    biased, qkv_biased, normed = not flags["disable-bias-linear"], flags["add-qkv-bias"], flags["qk-layernorm"]
    if normed and (biased or qkv_biased):
        raise _refusal("--qk-layernorm together with biases")
    kind = "qwen3" if normed else "qwen2" if qkv_biased and not biased else "llama"
    rope, factor = {"rope_type": "default", "rope_theta": float(flags["rotary-base"])}, flags["rope-scaling-factor"]
    if flags["use-rope-scaling"]:
        rope |= {"rope_type": "llama3", "factor": factor, **LLAMA3_SCALING}
    groups = flags["num-query-groups"]
    return {
        "model_type": kind,
        "num_hidden_layers": flags["num-layers"],
        "num_key_value_heads": groups if flags["group-query-attention"] else flags["num-attention-heads"],
        "head_dim": flags["kv-channels"],
        "rope_parameters": rope,
        **({"attention_bias": biased, "mlp_bias": biased} if kind == "llama" else {}),
    }


def _kimi_linear(flags: _Flags, model: Mapping[str, Any]) -> dict[str, Any]:
    pattern = flags["hybrid-layer-pattern"].replace("|", "")
    if not re.fullmatch(r"([K+][-E])+", pattern):
        raise _refusal(f"the pattern {pattern}: in Kimi-Linear each K or + is followed by one - or E")
    for key, wanted in KIMI_GEOMETRY.items():
        if ("K" if key.startswith("kda") else "+") in pattern and model[key] != wanted:
            raise _refusal(f"model.{key}={model[key]}; Kimi-Linear has {wanted}")
    flags.need("disable-bias-linear", True)
    flags.need("position-embedding-type", "none")
    if "+" in pattern:
        flags.need("rope-type", "rope")
    if "K" in pattern:
        flags.need("linear-num-value-heads", flags["linear-num-key-heads"])
        flags.need("linear-value-head-dim", flags["linear-key-head-dim"])
    flags.read |= {"num-layers", "multi-latent-attention", "rotary-base", "rope-type"}  # settled above
    return {
        "model_type": "kimi_linear",
        "num_hidden_layers": len(pattern) // 2,
        "num_key_value_heads": flags["num-attention-heads"],
        "layer_types": ["linear_attention" if mixer == "K" else "full_attention" for mixer in pattern[::2]],
        "mlp_layer_types": ["sparse" if mlp == "E" else "dense" for mlp in pattern[1::2]],
        **{field: flags[flag] for flag, field in KIMI_FIELDS.items()},
        **(_experts(flags) if "E" in pattern else {}),
    }


def _experts(flags: _Flags) -> dict[str, Any]:
    flags.need("moe-router-score-function", "sigmoid")
    flags.read |= {"moe-router-dtype", "moe-router-enable-expert-bias"}  # without a bias, zeros are written
    config = {field: flags[flag] for flag, field in EXPERT_FIELDS.items()}
    shared, remainder = divmod(flags["moe-shared-expert-intermediate-size"] or 0, config["moe_intermediate_size"])
    if remainder:
        raise _refusal("a shared expert whose width is no multiple of a routed one's")
    groups, chosen = flags["moe-router-num-groups"] or 1, flags["moe-router-group-topk"] or 1
    if chosen < groups and config["num_experts_per_tok"] // chosen != 2:
        raise _refusal("expert groups unless each chosen group gives two experts")
    return config | {
        "routed_scaling_factor": config["routed_scaling_factor"] or 1.0,
        "norm_topk_prob": config["num_experts_per_tok"] > 1,
        "n_shared_experts": shared,
        "n_group": groups,
        "topk_group": chosen,
    }


def _refusal(feature: str) -> ConfigError:
    return ConfigError(
        f"This model cannot be exported: Llama, Qwen2, Qwen3 and Kimi-Linear have no form for {feature}."
    )
