"""Fused attention for packed documents, alone or split over ranks. Plain PyTorch; tensors are `[s, b, h, d]`."""

from yunmo_megatron.attention.fused import FusedAttention
from yunmo_megatron.attention.max_logits import MaxLogits
from yunmo_megatron.attention.ring import RingAttention
from yunmo_megatron.attention.ulysses import UlyssesAttention
from yunmo_megatron.sequence import Documents

__all__ = ["Documents", "FusedAttention", "MaxLogits", "RingAttention", "UlyssesAttention"]
