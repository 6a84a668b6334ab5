"""From a transformers config to a recipe's `megatron` and `model` sections."""

from typing import Any

from yunmo_megatron.errors import ConfigError

MODEL_TYPES = "llama", "qwen2", "qwen3", "kimi_linear"
KIMI_GEOMETRY = {"kda_two_stage_gates": True, "mla_rotary": False, "mla_latent_norm_eps": 1e-6}
LLAMA3_SCALING = {"low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192}
"""Megatron has a flag for the factor alone."""

SHARED_FIELDS = {
    "vocab-size": "vocab_size",
    "hidden-size": "hidden_size",
    "ffn-hidden-size": "intermediate_size",
    "num-attention-heads": "num_attention_heads",
    "norm-epsilon": "rms_norm_eps",
    "max-position-embeddings": "max_position_embeddings",
}
KIMI_FIELDS = {
    "linear-num-key-heads": "linear_num_heads",
    "linear-num-value-heads": "linear_num_heads",
    "linear-key-head-dim": "linear_head_dim",
    "linear-value-head-dim": "linear_head_dim",
    "linear-conv-kernel-dim": "linear_conv_kernel_dim",
    "q-lora-rank": "q_lora_rank",
    "kv-lora-rank": "kv_lora_rank",
    "qk-head-dim": "qk_nope_head_dim",
    "qk-pos-emb-head-dim": "qk_rope_head_dim",
    "v-head-dim": "v_head_dim",
}
EXPERT_FIELDS = {
    "num-experts": "num_local_experts",
    "moe-router-topk": "num_experts_per_tok",
    "moe-ffn-hidden-size": "moe_intermediate_size",
    "moe-router-topk-scaling-factor": "routed_scaling_factor",
}


def sections_of(config: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    _refuse(config.hidden_act not in ("silu", "swish"), f"the activation {config.hidden_act}")
    _refuse(getattr(config, "quantization_config", None), "quantized weights")
    hybrid = config.model_type == "kimi_linear"
    flags = _fields(config, SHARED_FIELDS) | {
        "normalization": "RMSNorm",
        "swiglu": True,
        "untie-embeddings-and-output-weights": not config.tie_word_embeddings,
        **(_kimi_linear(config) if hybrid else _llama(config)),
    }
    return {flag: value for flag, value in flags.items() if value}, dict(KIMI_GEOMETRY) if hybrid else {}


def _llama(config: Any) -> dict[str, Any]:
    rope, biased = config.rope_parameters, getattr(config, "attention_bias", False)
    scaled = rope["rope_type"] == "llama3" and all(rope[key] == value for key, value in LLAMA3_SCALING.items())
    _refuse(rope["rope_type"] != "default" and not scaled, f"the rotary scaling {rope}")
    _refuse(rope.get("partial_rotary_factor", 1) != 1, "partial_rotary_factor")
    _refuse(rope["rope_theta"] % 1, "a rope_theta that is no whole number")
    _refuse("sliding_attention" in getattr(config, "layer_types", ()), "sliding-window attention")
    _refuse(biased != getattr(config, "mlp_bias", False), "one of attention_bias and mlp_bias without the other")
    return {
        "num-layers": config.num_hidden_layers,
        "group-query-attention": True,
        "num-query-groups": config.num_key_value_heads,
        "kv-channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "position-embedding-type": "rope",
        "rotary-base": int(rope["rope_theta"]),
        "use-rope-scaling": scaled,
        "rope-scaling-factor": scaled and rope["factor"],
        "disable-bias-linear": not biased,
        "add-qkv-bias": config.model_type == "qwen2",
        "qk-layernorm": config.model_type == "qwen3",
    }


def _kimi_linear(config: Any) -> dict[str, Any]:
    _refuse(config.attention_bias, "attention_bias in MLA")
    _refuse(config.num_key_value_heads != config.num_attention_heads, "grouped-query MLA")
    pairs = zip(config.layer_types, config.mlp_layer_types, strict=True)
    pattern = "".join("K+"[mixer == "full_attention"] + "-E"[mlp == "sparse"] for mixer, mlp in pairs)
    flags = {"hybrid-layer-pattern": pattern, **_fields(config, KIMI_FIELDS)}
    flags |= {"rope-type": "rope", "position-embedding-type": "none", "disable-bias-linear": True}
    if "E" not in pattern:
        return flags
    # Megatron renormalizes the chosen experts' scores exactly when there are several.
    active, grouped = config.num_experts_per_tok, config.topk_group < config.n_group
    _refuse(
        config.norm_topk_prob != (active > 1), f"norm_topk_prob={config.norm_topk_prob} with {active} active experts"
    )
    _refuse(grouped and active // config.topk_group != 2, "expert groups unless each chosen group gives two experts")
    return flags | {
        **_fields(config, EXPERT_FIELDS),
        "moe-shared-expert-intermediate-size": config.moe_intermediate_size * config.n_shared_experts,
        "moe-router-num-groups": grouped and config.n_group,
        "moe-router-group-topk": grouped and config.topk_group,
        "moe-router-score-function": "sigmoid",
        "moe-router-enable-expert-bias": True,
        "moe-router-load-balancing-type": "none",
        "moe-router-dtype": "fp32",
    }


def _fields(config: Any, names: dict[str, str]) -> dict[str, Any]:
    return {flag: getattr(config, field) for flag, field in names.items()}


def _refuse(present: Any, feature: str) -> None:
    if present:
        raise ConfigError(f"This model cannot be imported: Megatron has no form for {feature}.")
