"""The names of the norms that Transformer Engine fuses with a linear layer."""

FUSED_NORMS = (
    ("input_layernorm.", "self_attention.linear_qkv.layer_norm_"),
    ("input_layernorm.", "self_attention.in_proj.layer_norm_"),
    ("pre_mlp_layernorm.", "mlp.linear_fc1.layer_norm_"),
    ("self_attention.q_layernorm.", "self_attention.linear_q_up_proj.layer_norm_"),
    ("self_attention.kv_layernorm.", "self_attention.linear_kv_up_proj.layer_norm_"),
)
"""A norm's name as a module of its own, and its name inside the linear layer that Transformer Engine fuses it with."""


def with_separate_norms(key: str) -> str:
    """A checkpoint's key as it is on layers that fuse no norm."""
    for separate, fused in FUSED_NORMS:
        key = key.replace(fused, separate)
    return key
