"""cuDNN's fused attention as a `Kernel`, through the operators behind SDPA, which also return the log-sum-exp.

It is the fastest kernel that PyTorch ships, but it builds an execution plan for each new shape, and it does not
handle packed documents.
"""

import torch
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Gradients


def supports(q: Tensor, k: Tensor, v: Tensor, block: Block) -> bool:
    """Whether cuDNN can run both passes on these inputs, which are as for `Kernel.forward`."""
    grouped = q.shape[2] != k.shape[2]
    # With gradients required, the check includes the backward kernel's limits.
    q, k, v = (_heads_first(t).detach().requires_grad_() for t in (q, k, v))
    with torch.enable_grad():
        params = torch.backends.cuda.SDPAParams(q, k, v, None, block.dropout, block.causal, grouped)
        return torch.backends.cuda.can_use_cudnn_attention(params)


def forward(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
    """See `Kernel.forward`. `block.documents` must be None."""
    out, lse, *_, seed, offset, _ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        *map(_heads_first, (q, k, v)), None, True, block.dropout, block.causal, scale=block.scale
    )
    return Attended(_tokens_first(out), lse.reshape(out.shape[:3]), (seed, offset))


def backward(dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
    """See `Kernel.backward`."""
    # PyTorch caches cuDNN's plan by the strides of q, k and v only, so `dout` and `out` must not vary in layout.
    dout, out = dout.contiguous(), saved.out.contiguous()
    dq, dk, dv = torch.ops.aten._scaled_dot_product_cudnn_attention_backward(
        *map(_heads_first, (dout, q, k, v, out)),
        saved.lse.contiguous().unsqueeze(-1),
        *saved.rng,
        None,
        None,
        None,
        len(q),
        len(k),
        block.dropout,
        block.causal,
        scale=block.scale,
    )
    return _tokens_first(dq), _tokens_first(dk), _tokens_first(dv)


def _heads_first(tensor: Tensor) -> Tensor:
    if tensor.shape[1] == 1:  # a batch of one has an arbitrary stride; normalize it, so that the plan is reused
        return tensor[:, 0].unsqueeze(0).transpose(1, 2)
    return tensor.permute(1, 2, 0, 3)


def _tokens_first(tensor: Tensor) -> Tensor:
    return tensor.permute(2, 0, 1, 3)
