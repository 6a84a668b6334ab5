"""This project's Hopper kernels for causal attention with a head dimension of 64, as a `Kernel`.

With heads this narrow, cuDNN reaches only 40% of the GPU's peak throughput.
"""

import torch
from torch import Tensor

from yunmo_megatron import hopper
from yunmo_megatron.attention import cudnn
from yunmo_megatron.attention.block import Attended, Block, Gradients

_LEAST_KEYS = 256 * 128
"""Summed over the batch and key-value heads. With fewer, the GPU idles while the longest backward programs finish."""
_LEAST_LOGITS = 1 << 27
"""With fewer logits, cuDNN finishes in the time that it takes to launch these kernels."""


def supports(q: Tensor, k: Tensor, v: Tensor, block: Block) -> bool:
    """Whether these kernels can run the inputs, which are as for `Kernel.forward`, and are faster than cuDNN's."""
    plain = (
        block.causal
        and block.documents is None
        and not block.dropout
        and not block.window_within(len(q))
        and block.scale > 0
    )
    fits = q.shape[3] == v.shape[3] == 64 and len(q) % 128 == 0
    large = k.shape[:3].numel() >= _LEAST_KEYS and q.shape[:3].numel() * len(k) >= _LEAST_LOGITS
    allowed = block.own_kernels and not torch.are_deterministic_algorithms_enabled()  # atomic adds vary in order
    return plain and fits and large and allowed and hopper.obstacle(q.device, q.dtype) is None


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    """See `Kernel.forward`. It falls back to cuDNN unless each query group has a multiple of 4 heads."""
    from yunmo_megatron.hopper.attention_forward import attention_forward

    if q.shape[2] % (4 * k.shape[2]):
        return cudnn.forward(q, k, v, block)
    return Attended(*attention_forward(q, k, v, block.scale), None)


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    """See `Kernel.backward`."""
    from yunmo_megatron.hopper.attention_backward import attention_backward

    return attention_backward(dout, q, k, v, saved.out, saved.lse, block.scale)
