"""Attention a few heads at a time, for inputs that are too large for a kernel's 32-bit offsets.

Above 2^31 elements, the backward pass of cuDNN 9.19 silently returns wrong gradients for all queries and keys.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Gradients, Kernel

MOST_ELEMENTS = 1 << 30
"""The largest tensor that one kernel call gets, in elements. It leaves room for the padding that kernels add."""


def too_large(*tensors: Tensor) -> bool:
    """Whether any of `tensors` exceeds `MOST_ELEMENTS`. A strided view counts with all the memory that it spans."""
    spans = (sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)) for t in tensors)
    return max(spans) >= MOST_ELEMENTS or max(t.numel() for t in tensors) > MOST_ELEMENTS


@dataclass(frozen=True)
class ByHeads:
    """A `Kernel` that calls `kernel` on as many heads at a time as fit in `MOST_ELEMENTS`."""

    kernel: Kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
        out, lses, rngs = q.new_empty(*q.shape[:3], v.shape[3]), [], []
        for heads, kv_heads in _head_slices(q, k, v):
            part = self.kernel.forward(
                _select_heads(q, heads), _select_heads(k, kv_heads), _select_heads(v, kv_heads), block
            )
            out[:, :, heads] = part.out
            lses.append(part.lse)
            rngs.append(part.rng)
        return Attended(out, torch.cat(lses, 1), rngs)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        slices = list(_head_slices(q, k, v))
        sum_dtype = torch.promote_types(k.dtype, torch.float32) if len(slices) > k.shape[2] else k.dtype
        dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=sum_dtype), v.new_zeros(v.shape, dtype=sum_dtype)
        for (heads, kv_heads), rng in zip(slices, saved.rng, strict=True):
            saved_part = Attended(_select_heads(saved.out, heads), saved.lse[:, heads].contiguous(), rng)
            tensors = (
                _select_heads(dout, heads),
                _select_heads(q, heads),
                _select_heads(k, kv_heads),
                _select_heads(v, kv_heads),
            )
            dq[:, :, heads], dk_part, dv_part = self.kernel.backward(*tensors, block, saved_part)
            dk[:, :, kv_heads] += dk_part
            dv[:, :, kv_heads] += dv_part
        return dq, dk.to(k.dtype), dv.to(v.dtype)


def _head_slices(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[slice, slice]]:
    """Each call's query heads and their key-value heads: whole query groups, or an equal part of one group."""
    heads, heads_per_group = q.shape[2], q.shape[2] // k.shape[2]
    per_head = max(len(q), len(k)) * q.shape[1] * max(q.shape[3], v.shape[3])
    counts = [
        n for n in range(1, heads + 1) if heads % n == 0 and (n % heads_per_group == 0 or heads_per_group % n == 0)
    ]
    count = max((n for n in counts if n * per_head <= MOST_ELEMENTS), default=0)
    if not count:
        raise ValueError(
            f"one attention head has {per_head:,} elements, but a kernel takes at most {MOST_ELEMENTS:,}; "
            "use a smaller batch, or ring attention over more ranks"
        )
    for start in range(0, heads, count):
        yield slice(start, start + count), slice(start // heads_per_group, -(-(start + count) // heads_per_group))


def _select_heads(tensor: Tensor, heads: slice) -> Tensor:
    return tensor[:, :, heads].contiguous()
