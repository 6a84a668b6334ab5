"""This project's Hopper kernels for causal attention: as a `Kernel` for heads of 64, and backwards also for 128.

cuDNN reaches about 40% of the GPU's peak throughput with heads of 64, and half of it backwards with heads of 128.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from yunmo_megatron import hopper
from yunmo_megatron.attention import cudnn
from yunmo_megatron.attention.block import Attended, Block, Gradients, Kernel

_LEAST_KEYS = 256 * 128
"""Summed over the batch and key-value heads. With fewer, the GPU idles while the longest backward programs finish."""
_LEAST_LOGITS = 1 << 27
"""With fewer logits, cuDNN finishes in the time that it takes to launch these kernels."""


def supports(q: Tensor, k: Tensor, v: Tensor, block: Block) -> bool:
    """Whether these kernels can run the inputs, which are as for `Kernel.forward`, and are faster than cuDNN's."""
    return q.shape[3] == 64 and not block.window_within(len(q)) and supports_backward(q, k, v, block)


def supports_backward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> bool:
    """The same for `backward` alone. It also takes heads of 128, and a sliding window."""
    plain = block.causal and block.documents is None and not block.dropout and block.scale > 0
    fits = q.shape[3] == v.shape[3] in (64, 128) and len(q) % 128 == 0
    logits = q.shape[:3].numel() * min(len(k), 2 * (block.window or len(k)))
    large = k.shape[:3].numel() >= _LEAST_KEYS and logits >= _LEAST_LOGITS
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

    return attention_backward(dout, q, k, v, saved.out, saved.lse, block.scale, block.window_within(len(q)))


@dataclass(frozen=True)
class OwnBackward:
    """A `Kernel` that is `kernel`, but for the backward passes that `supports_backward` accepts.

    Strided queries stay with cuDNN, which reads them in place: copying them would cost more than our kernel saves.
    """

    kernel: Kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
        return self.kernel.forward(q, k, v, block)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        pays = q.is_contiguous() or block.window_within(len(q))
        run = backward if pays and supports_backward(q, k, v, block) else self.kernel.backward
        return run(dout, q, k, v, block, saved)
