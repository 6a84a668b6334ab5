"""Attention over keys that come a block at a time."""

import torch
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Kernel
from yunmo_megatron.attention.fused import kernel_for
from yunmo_megatron.attention.max_logits import MaxLogits


class Merged:
    """The output of the queries `q` over all blocks so far, merged in fp32 by their log-sum-exp.

    Args:
        q: `[s, b, h, d]`.
        v: Any values, for their head dimension.
    """

    def __init__(self, q: Tensor, v: Tensor) -> None:
        sum_dtype = torch.promote_types(q.dtype, torch.float32)
        self._q, self._out = q, q.new_zeros((*q.shape[:3], v.shape[-1]), dtype=sum_dtype)
        self._lse = q.new_full((q.shape[1], q.shape[2], len(q)), -torch.inf, dtype=sum_dtype)
        self._calls: list[tuple[Kernel, object]] = []

    def add(self, rows: slice, k: Tensor, v: Tensor, block: Block, max_logits: MaxLogits | None) -> None:
        """Let the queries `rows` attend to these keys and values too."""
        q, lse = self._q[rows], self._lse[..., rows]
        kernel = kernel_for(q, k, v, block)
        part = kernel.forward(q, k, v, block)
        if max_logits is not None:
            max_logits.observe(q, k, part.lse, block)
        merge_weight = torch.sigmoid(part.lse - lse).permute(2, 0, 1)[..., None]
        self._out[rows].lerp_(part.out.to(lse.dtype), merge_weight)
        lse.copy_(torch.logaddexp(lse, part.lse))
        self._calls.append((kernel, part.rng))

    def result(self) -> Attended:
        """Its `rng` lists each block's kernel, with the random state of its dropout."""
        return Attended(self._out.to(self._q.dtype), self._lse, self._calls)
