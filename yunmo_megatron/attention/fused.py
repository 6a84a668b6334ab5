"""Core attention on the fastest kernel for its inputs. No kernel builds an `[s, s]` mask or matrix of logits."""

import torch
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.attention import cudnn, flash, narrow, packed, reference
from yunmo_megatron.attention.block import Attended, Block, Kernel
from yunmo_megatron.attention.by_heads import ByHeads, too_large
from yunmo_megatron.attention.max_logits import MaxLogits
from yunmo_megatron.attention.rectangles import LEAST_TOKENS, Rectangles
from yunmo_megatron.attention.triangles import Mirrored
from yunmo_megatron.sequence import Documents


def kernel_for(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Kernel:
    """The fastest kernel that can run these inputs, which are as for `Kernel.forward`."""
    kernel = _fastest_kernel(q, k, v, block)
    kernel = Mirrored(kernel) if block.mirrored else kernel
    return ByHeads(kernel) if too_large(q, k, v) else kernel


def _fastest_kernel(q: Tensor, k: Tensor, v: Tensor, block: Block) -> Kernel:
    if not q.is_cuda or q.element_size() != 2:
        return reference
    if narrow.supports(q, k, v, block):
        return narrow
    large = not block.causal and min(len(q), len(k)) >= LEAST_TOKENS
    if not (block.recurring or large) or not cudnn.supports(q, k, v, block):
        return flash
    if not block.recurring:
        return Rectangles(cudnn, flash)
    return packed if block.documents else packed.for_one_document(len(q), block)


def check_shapes(q: Tensor, k: Tensor, v: Tensor, documents: Documents | None, tokens: int) -> None:
    """Raise `ValueError` unless the shapes are valid for attention.

    Args:
        q: `[s, b, h, d]`.
        k: `[s_kv, b, h_kv, d]`, where `h_kv` divides `h`.
        v: `[s_kv, b, h_kv, dv]`.
        documents: If given, they must have `tokens` tokens, and the batch must be one.
        tokens: The length of the whole sequence, of which `q` may be one rank's shard.
    """
    if not (q.dim() == k.dim() == v.dim() == 4 and k.shape[:3] == v.shape[:3] and q.shape[1::2] == k.shape[1::2]):
        raise ValueError(
            "attention takes queries [s, b, h, d], keys [s_kv, b, h_kv, d] and values [s_kv, b, h_kv, dv], "
            f"got {q.shape}, {k.shape}, {v.shape}"
        )
    if q.shape[2] % k.shape[2]:
        raise ValueError(f"{q.shape[2]} query heads do not divide among {k.shape[2]} key-value heads")
    if documents is not None and (q.shape[1] != 1 or documents.total != tokens):
        raise ValueError(
            f"packed documents need a batch of one with exactly their {documents.total} tokens, "
            f"got a batch of {q.shape[1]} with {tokens} tokens"
        )


def checked_window(window: int | None) -> int | None:
    if window is not None and window < 1:
        raise ValueError(f"window counts the query itself, so it must be at least 1, or None; got {window}")
    return window


class FusedAttention(nn.Module):
    """Softmax attention: multi-head, grouped-query, or with values of another head dimension (MLA).

    16-bit inputs on a GPU run on cuDNN or FlashAttention. All others run on a plain PyTorch reference.

    Args:
        scale: The factor on the logits. None means `d ** -0.5`.
        causal: Whether the mask is causal, unless a call says otherwise.
        dropout: The probability of dropping an attention weight, in training mode.
        own_kernels: On Hopper, run large bf16 inputs with a head dimension of 64 or 128 on this project's kernels.
        window: A sliding window: the number of tokens that a query sees, itself included. It needs a causal mask.
    """

    def __init__(
        self,
        *,
        scale: float | None = None,
        causal: bool = True,
        dropout: float = 0.0,
        own_kernels: bool = True,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.scale, self.causal, self.dropout, self.own_kernels = scale, causal, dropout, own_kernels
        self.window = checked_window(window)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        documents: Documents | None = None,
        max_logits: MaxLogits | None = None,
        causal: bool | None = None,
    ) -> Tensor:
        """The attention output, `[s, b, h, dv]`.

        Args:
            query: `[s, b, h, d]`.
            key: `[s_kv, b, h_kv, d]`, where `h_kv` divides `h`. A causal mask needs `s_kv == s`.
            value: `[s_kv, b, h_kv, dv]`.
            documents: Keeps attention within each packed document. Needs a causal mask and a batch of one.
            max_logits: Updated in place with each head's largest logit, for QK-Clip.
            causal: Overrides the module's setting for this call.
        """
        check_shapes(query, key, value, documents, len(query))
        causal = self.causal if causal is None else causal
        if (causal and len(query) != len(key)) or (documents is not None and not causal):
            raise ValueError("causal attention needs as many queries as keys, and packed documents need causal=True")
        if self.window and not causal:
            raise ValueError("a sliding window needs causal=True")
        block = Block(
            scale=query.shape[-1] ** -0.5 if self.scale is None else self.scale,
            causal=causal,
            documents=documents,
            window=self.window,
            dropout=self.dropout if self.training else 0.0,
            own_kernels=self.own_kernels,
        )
        return _Attention.apply(query, key, value, block, max_logits)


class _AttentionContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    kernel: Kernel
    block: Block
    rng: object


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _AttentionContext, q: Tensor, k: Tensor, v: Tensor, block: Block, max_logits: MaxLogits | None
    ) -> Tensor:
        ctx.kernel, ctx.block = kernel_for(q, k, v, block), block
        with torch.autocast(q.device.type, enabled=False):
            out, lse, ctx.rng = ctx.kernel.forward(q, k, v, block)
            if max_logits is not None:
                max_logits.observe(q, k, lse, block)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _AttentionContext, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        return *ctx.kernel.backward(dout, q, k, v, ctx.block, Attended(out, lse, ctx.rng)), None, None
