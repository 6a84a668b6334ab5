"""A small random model of each family, with fields away from their defaults, and what compares their files."""

import json
from copy import deepcopy

import torch
import transformers
from safetensors.torch import load_file

from yunmo_megatron.cli import main

SIZES = {"vocab_size": 300, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "initializer_range": 0.2}
SIZES |= {"pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LLAMA3 |= {"original_max_position_embeddings": 8192}
YARN = {"rope_type": "yarn", "rope_theta": 500.0, "factor": 8.0, "original_max_position_embeddings": 64}
GROUPED = {"num_key_value_heads": 2, "head_dim": 16, "rms_norm_eps": 1e-3, "max_position_embeddings": 512}
MLA = {"num_key_value_heads": 4, "kv_lora_rank": 16, "v_head_dim": 8, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4}
KIMI = MLA | {"linear_num_heads": 4, "linear_head_dim": 8, "num_local_experts": 8, "moe_intermediate_size": 16}
KIMI |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN_MOE = GROUPED | {"num_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 16}
DEEPSEEK = MLA | {"q_lora_rank": 12, "qk_rope_head_dim": 8, "n_routed_experts": 12, "moe_intermediate_size": 16}
DEEPSEEK |= {"first_k_dense_replace": 1, "rms_norm_eps": 1e-3, "max_position_embeddings": 512}
DEEPSEEK |= {"num_experts_per_tok": 4, "n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7}
DELTA_NET = GROUPED | {
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
DELTA_NET |= {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_key_head_dim": 8}
DELTA_NET |= {"linear_value_head_dim": 6, "linear_conv_kernel_dim": 3, "partial_rotary_factor": 0.5}
GATED_EXPERTS = QWEN_MOE | DELTA_NET | {"shared_expert_intermediate_size": 24}
MODELS = {
    "llama": (
        "llama",
        {"num_key_value_heads": 2, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3": ("llama", {"max_position_embeddings": 9000, "rope_parameters": LLAMA3}),
    "llama-linear": ("llama", {"rope_parameters": {"rope_type": "linear", "rope_theta": 300.0, "factor": 4.0}}),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen2-windows": ("qwen2", GROUPED | {"use_sliding_window": True, "sliding_window": 9, "max_window_layers": 1}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 16}),
    "qwen3-yarn": ("qwen3", GROUPED | {"rope_parameters": YARN | {"beta_fast": 4.0, "truncate": False}}),
    "mistral": ("mistral", GROUPED | {"sliding_window": 21}),
    "mixtral": ("mixtral", GROUPED | {"num_local_experts": 4, "num_experts_per_tok": 3, "router_aux_loss_coef": 0.02}),
    "qwen3-moe": (
        "qwen3_moe",
        QWEN_MOE | {"norm_topk_prob": True, "rope_parameters": YARN | {"attention_factor": 1.0}},
    ),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        QWEN_MOE
        | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [1], "tie_word_embeddings": True},
    ),
    "deepseek": (
        "deepseek_v3",
        DEEPSEEK | {"n_shared_experts": 2, "rope_parameters": YARN | {"mscale": 0.7, "mscale_all_dim": 1.3}},
    ),
    "kimi-k2": (
        "deepseek_v3",
        DEEPSEEK
        | {"n_group": 1, "topk_group": 1, "first_k_dense_replace": 0}
        | {"rope_parameters": YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "beta_fast": 1.0, "beta_slow": 0.5}},
    ),
    "deepseek-odd": (
        "deepseek_v3",
        DEEPSEEK
        | {"q_lora_rank": None, "rope_interleave": False, "norm_topk_prob": False}
        | {"num_experts_per_tok": 3, "n_shared_experts": 0},
    ),
    "qwen3-next": ("qwen3_next", GATED_EXPERTS | {"router_aux_loss_coef": 0.02}),
    "qwen3-next-mixed": (
        "qwen3_next",
        GATED_EXPERTS | {"mlp_only_layers": [1], "norm_topk_prob": False, "rope_parameters": YARN},
    ),
    "qwen3.5": ("qwen3_5_text", DELTA_NET | {"tie_word_embeddings": True}),
    "qwen3.5-moe": ("qwen3_5_moe_text", GATED_EXPERTS),
    "kimi": ("kimi_linear", KIMI | {"num_experts_per_tok": 3}),
    "kimi-groups": (
        "kimi_linear",
        KIMI | {"num_experts_per_tok": 2, "n_group": 2, "q_lora_rank": 12, "n_shared_experts": 0},
    ),
}


def config_for(name, **changes):
    model_type, fields = MODELS[name]
    return transformers.AutoConfig.for_model(model_type, **deepcopy(SIZES | fields | changes))


def saved_model(name, folder, **changes):
    model = transformers.AutoModelForCausalLM.from_config(config_for(name, **changes), attn_implementation="eager")
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)  # so that no norm is all ones, and no bias all zeros
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def files(folder):
    found = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    return {name.replace("block_sparse_moe", "mlp"): tensor for name, tensor in found.items()}


def assert_identical(first, second):
    first, second = files(first), files(second)
    assert first and first.keys() == second.keys()
    assert all(first[name].dtype == second[name].dtype and torch.equal(first[name], second[name]) for name in first)


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def convert(*words):
    return main(list(map(str, words)))
