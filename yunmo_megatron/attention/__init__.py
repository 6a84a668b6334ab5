"""Fused attention for packed documents, on one rank or under context parallelism. Independent of Megatron.

Tensors have Megatron's layout `[s, b, h, d]`: tokens, batch, heads and head dimension. Keys and values may have
fewer heads, `h_kv`, and values another head dimension, `dv`.
"""

from yunmo_megatron.attention.fused import FusedAttention
from yunmo_megatron.attention.max_logits import MaxLogits
from yunmo_megatron.attention.ring import RingAttention
from yunmo_megatron.attention.ulysses import UlyssesAttention
from yunmo_megatron.sequence import Documents

__all__ = ["Documents", "FusedAttention", "MaxLogits", "RingAttention", "UlyssesAttention"]
