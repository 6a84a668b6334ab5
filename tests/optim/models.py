"""Small transformers models, and the logical matrices of their weights as their forward passes split them."""

import torch
import transformers

SIZES = {
    "vocab_size": 64,
    "hidden_size": 32,
    "intermediate_size": 40,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
    "initializer_range": 0.3,
    **dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id")),
}
GROUPED = {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = GROUPED | {"num_local_experts": 2, "num_experts_per_tok": 2}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16}
SHARED = {"shared_expert_intermediate_size": 16}
GDN = GROUPED | {
    "num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"], "linear_num_key_heads": 2,
    "linear_num_value_heads": 4, "linear_key_head_dim": 8, "linear_value_head_dim": 6,
}  # fmt: skip
MLA = {
    "num_key_value_heads": 4, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_nope_head_dim": 8, "qk_rope_head_dim": 4,
    "v_head_dim": 6, "n_routed_experts": 4, "num_experts_per_tok": 4, "moe_intermediate_size": 16,
    "first_k_dense_replace": 0, "n_group": 1, "topk_group": 1,
}  # fmt: skip
NO_DROPOUT = dict.fromkeys(("attn_pdrop", "resid_pdrop", "embd_pdrop"), 0.0)


def in_turn(*sizes):
    return lambda w: [part.flatten(0, 1) for part in w.view(-1, sum(sizes), w.shape[1]).split(sizes, 1)]


def halves(w):
    return w.chunk(2)


FAMILIES = {
    "llama": (GROUPED | {"tie_word_embeddings": True}, {}),
    "phi3": ({"num_key_value_heads": 2}, {"qkv_proj": in_turn(32, 16, 16), "gate_up_proj": halves}),
    "gpt2": (NO_DROPOUT, {"c_attn": lambda w: w.chunk(3, 1)}),
    "gpt_neox": ({}, {"query_key_value": in_turn(8, 8, 8)}),
    "gpt_bigcode": (NO_DROPOUT, {"c_attn": in_turn(32, 8, 8)}),
    "falcon": ({"new_decoder_architecture": True, "num_kv_heads": 2}, {"query_key_value": in_turn(16, 8, 8)}),
    "mixtral": (EXPERTS, {"gate_up_proj": halves}),
    "llama4_text": (EXPERTS | {"intermediate_size_mlp": 40}, {"gate_up_proj": lambda w: w.chunk(2, 1)}),
    "gpt_oss": (EXPERTS, {"gate_up_proj": lambda w: (w[:, ::2], w[:, 1::2])}),
    "deepseek_v3": (MLA, {"kv_b_proj": in_turn(8, 6), "gate_up_proj": halves}),
    "qwen3_next": (
        GDN | QWEN_EXPERTS | SHARED,
        {
            "in_proj_qkvz": in_turn(8, 8, 12, 12),
            "in_proj_ba": in_turn(2, 2),
            "q_proj": in_turn(8, 8),
            "gate_up_proj": halves,
        },
    ),
    "qwen3_5_text": (GDN, {"in_proj_qkv": in_turn(16, 16, 24), "q_proj": in_turn(8, 8)}),
}
"""By `model_type`: the config's fields, and how each fused weight, or each expert's, splits."""
ADAMW = "embed", "lm_head", "wte", "wpe", "mlp.gate.", "router", "shared_expert_gate", "conv1d", "bias"


def build(kind, implementation=None, **fields):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(kind, **SIZES | FAMILIES.get(kind, [{}])[0] | fields)
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation=implementation).train()


def logical_matrices(kind, name, weight):
    """Empty for a weight that takes AdamW."""
    if weight.dim() == 1 or any(word in name for word in ADAMW):
        return []
    split = FAMILIES[kind][1].get(name.removesuffix(".weight").rpartition(".")[2], lambda w: [w])
    return [matrix for entry in weight.reshape(-1, *weight.shape[-2:]) for matrix in split(entry)]


def backward(model, step, rank=0, ranks=1):
    """On this rank's share of a batch of six."""
    tokens = torch.randint(64, (6, 24), generator=torch.Generator().manual_seed(step)).chunk(ranks)[rank]
    model.zero_grad()
    model(tokens, labels=tokens, use_cache=False).loss.backward()


def whole(tensors):
    """A copy of named tensors, gathered if they are sharded."""
    return {name: getattr(own, "full_tensor", own.clone)().detach().clone() for name, own in tensors}
