"""PyTorch's FlashAttention-2: about half cuDNN's speed on Hopper, but any shape and any documents at once."""

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Gradients


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    out, lse, rng_state, unused, _ = torch.ops.aten._flash_attention_forward(
        *_inputs(block, q, k, v), *_lengths(block, q, k), block.dropout, block.causal, False, scale=block.scale
    )
    return Attended(_output(block, out, v), lse[None] if block.documents else lse, (rng_state, unused))


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    dq, dk, dv = torch.ops.aten._flash_attention_backward(
        *_inputs(block, dout, q, k, v, saved.out),
        (saved.lse[0] if block.documents else saved.lse).contiguous(),
        *_lengths(block, q, k),
        block.dropout,
        block.causal,
        *saved.rng,
        scale=block.scale,
    )
    return _output(block, dq, q), _output(block, dk, k), _output(block, dv, v)


def _inputs(block: Block, *tensors: Tensor) -> list[Tensor]:
    """The kernel takes one width for everything, a multiple of 8. Zeros change neither logits nor outputs."""
    width = -(-max(t.shape[-1] for t in tensors) // 8) * 8
    padded = [t if t.shape[-1] == width else F.pad(t, (0, width - t.shape[-1])) for t in tensors]
    return [t[:, 0] if block.documents else t.transpose(0, 1) for t in padded]


def _output(block: Block, tensor: Tensor, like: Tensor) -> Tensor:
    return (tensor[:, None] if block.documents else tensor.transpose(0, 1))[..., : like.shape[-1]]


def _lengths(block: Block, q: Tensor, k: Tensor) -> tuple[Tensor | None, Tensor | None, int, int]:
    if block.documents is None:
        return None, None, len(q), len(k)
    edges, longest = block.documents.cu_seqlens(q.device), max(block.documents.lengths)
    return edges, edges, longest, longest
