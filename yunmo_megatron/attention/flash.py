"""PyTorch's FlashAttention-2 as a `Kernel`.

It has about half of cuDNN's speed on Hopper, but needs no planning for a new shape and handles packed documents
and sliding windows.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Gradients


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    """See `Kernel.forward`."""
    out, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
        *_to_flash_layout(block, q, k, v),
        *_length_arguments(block, q, k),
        block.dropout,
        block.causal,
        False,
        scale=block.scale,
        **_window_arguments(block, q),
    )
    return Attended(_from_flash_layout(block, out, v), lse[None] if block.documents else lse, (rng_state, unused))


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    """See `Kernel.backward`."""
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        *_to_flash_layout(block, dout, q, k, v, saved.out),
        (saved.lse[0] if block.documents else saved.lse).contiguous(),
        *_length_arguments(block, q, k),
        block.dropout,
        block.causal,
        *saved.rng,
        scale=block.scale,
        **_window_arguments(block, q),
    )
    return _from_flash_layout(block, dq, q), _from_flash_layout(block, dk, k), _from_flash_layout(block, dv, v)


def _to_flash_layout(block: Block, *tensors: Tensor) -> list[Tensor]:
    """The tensors in the kernel's layout, zero-padded to one head dimension that is a multiple of 8."""
    width = -(-max(t.shape[-1] for t in tensors) // 8) * 8
    padded = [t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1])) for t in tensors]
    return [t[:, 0] if block.documents else t.transpose(0, 1) for t in padded]


def _from_flash_layout(block: Block, tensor: Tensor, like: Tensor) -> Tensor:
    return (tensor[:, None] if block.documents else tensor.transpose(0, 1))[..., : like.shape[-1]]


def _window_arguments(block: Block, q: Tensor) -> dict[str, int]:
    window = block.window_within(len(q))
    return {"window_size_left": window - 1, "window_size_right": 0} if window else {}


def _length_arguments(block: Block, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None, int, int]:
    if block.documents is None:
        return None, None, len(q), len(k)
    cu_seqlens, longest = block.documents.cu_seqlens(q.device), max(block.documents.lengths)
    return cu_seqlens, cu_seqlens, longest, longest
