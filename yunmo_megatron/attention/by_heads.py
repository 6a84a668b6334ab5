"""Inputs too large for a kernel's 32-bit offsets, a few heads at a time.

Past 2^31 elements, cuDNN's backward pass (9.19) gives wrong gradients for all queries and keys, and no error.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Gradients, Kernel

MOST_ELEMENTS = 1 << 30
"""In one call. It leaves room for the padding that kernels add."""


def too_large(*tensors: Tensor) -> bool:
    """A view counts with all that it strides over."""
    spans = (sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)) for t in tensors)
    return max(spans) >= MOST_ELEMENTS or max(t.numel() for t in tensors) > MOST_ELEMENTS


@dataclass(frozen=True)
class ByHeads:
    kernel: Kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
        out, lses, rngs = q.new_empty(*q.shape[:3], v.shape[3]), [], []
        for heads, groups in _slices(q, k, v):
            part = self.kernel.forward(_take(q, heads), _take(k, groups), _take(v, groups), block)
            out[:, :, heads] = part.out
            lses.append(part.lse)
            rngs.append(part.rng)
        return Attended(out, torch.cat(lses, 1), rngs)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        slices = list(_slices(q, k, v))
        summed = torch.promote_types(k.dtype, torch.float32) if len(slices) > k.shape[2] else k.dtype
        dq, dk, dv = q.new_empty(q.shape), k.new_zeros(k.shape, dtype=summed), v.new_zeros(v.shape, dtype=summed)
        for (heads, groups), rng in zip(slices, saved.rng, strict=True):
            own = Attended(_take(saved.out, heads), saved.lse[:, heads].contiguous(), rng)
            tensors = _take(dout, heads), _take(q, heads), _take(k, groups), _take(v, groups)
            dq[:, :, heads], keys, values = self.kernel.backward(*tensors, block, own)
            dk[:, :, groups] += keys
            dv[:, :, groups] += values
        return dq, dk.to(k.dtype), dv.to(v.dtype)


def _slices(q: Tensor, k: Tensor, v: Tensor) -> Iterator[tuple[slice, slice]]:
    """Query heads, and their key-value heads: whole groups, or equal parts of one."""
    heads, each = q.shape[2], q.shape[2] // k.shape[2]
    per_head = max(len(q), len(k)) * q.shape[1] * max(q.shape[3], v.shape[3])
    counts = [n for n in range(1, heads + 1) if heads % n == 0 and (n % each == 0 or each % n == 0)]
    count = max((n for n in counts if n * per_head <= MOST_ELEMENTS), default=0)
    if not count:
        raise ValueError(
            f"one attention head has {per_head:,} elements, and a kernel takes {MOST_ELEMENTS:,}; "
            "use a smaller batch, or a ring over more ranks"
        )
    for start in range(0, heads, count):
        yield slice(start, start + count), slice(start // each, -(-(start + count) // each))


def _take(tensor: Tensor, heads: slice) -> Tensor:
    return tensor[:, :, heads].contiguous()
