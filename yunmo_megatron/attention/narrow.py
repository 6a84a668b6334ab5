"""Causal attention with heads of 64 on Hopper, where cuDNN reaches only 40% of the card's rate."""

import torch
from torch import Tensor

from yunmo_megatron import hopper
from yunmo_megatron.attention import cudnn
from yunmo_megatron.attention.block import Attended, Block, Gradients

_LEAST_KEYS = 256 * 128
"""Over all key-value heads. With fewer, the backward pass's longest programs outlast all the rest."""
_LEAST_LOGITS = 1 << 27
"""With fewer, cuDNN is done in the time that our launches take."""


def supports(q: Tensor, k: Tensor, v: Tensor, block: Block) -> bool:
    plain = block.causal and block.documents is None and not block.dropout and block.scale > 0
    fits = q.shape[3] == v.shape[3] == 64 and len(q) % 128 == 0
    large = k.shape[:3].numel() >= _LEAST_KEYS and q.shape[:3].numel() * len(k) >= _LEAST_LOGITS
    allowed = block.own_kernels and not torch.are_deterministic_algorithms_enabled()  # it adds with atomics
    return plain and fits and large and allowed and hopper.obstacle(q.device, q.dtype) is None


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    from yunmo_megatron.hopper.attention_forward import attention_forward

    if q.shape[2] % (4 * k.shape[2]):
        return cudnn.forward(q, k, v, block)
    return Attended(*attention_forward(q, k, v, block.scale), None)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    from yunmo_megatron.hopper.attention_backward import attention_backward

    return attention_backward(dout, q, k, v, saved.out, saved.lse, block.scale)
