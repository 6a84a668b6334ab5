"""A sliding window on a kernel that has only a causal mask, as cuDNN's has in PyTorch.

Cut the sequence into chunks of one window. A query then sees its own chunk up to itself, and the previous chunk from
just after its own place on. The first is a causal triangle; so is the second, with the tokens in reverse order.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.attention.block import PADDING_LSE, Attended, Block, Gradients, Kernel, add_gradients, merge_into
from yunmo_megatron.fused.channels import has_wide_elements

LEAST_WINDOW = 1024
"""Under this the triangles' passes over memory cost more than FlashAttention's slower products."""


@dataclass(frozen=True)
class Mirrored:
    """A `Kernel` for a `mirrored` block: it runs `kernel` on the tokens in reverse order."""

    kernel: Kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
        out, lse, rng = self.kernel.forward(_reversed(q), _reversed(k), _reversed(v), replace(block, mirrored=False))
        return Attended(_reversed(out), lse.flip(-1), rng)

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        saved = Attended(_reversed(saved.out), saved.lse.flip(-1), saved.rng)
        dout, q, k, v = map(_reversed, (dout, q, k, v))
        dq, dk, dv = self.kernel.backward(dout, q, k, v, replace(block, mirrored=False), saved)
        return _reversed(dq), _reversed(dk), _reversed(dv)


def _reversed(tensor: Tensor) -> Tensor:
    """`tensor.flip(0)`. That moves one element at a time, so it is given elements of 16 bytes where it can be."""
    if not has_wide_elements(tensor):
        return tensor.flip(0)
    flipped = tensor.view(torch.complex128).flip(0)
    return flipped.view(tensor.dtype) if flipped.stride(-1) == 1 else tensor.flip(0)


@dataclass(frozen=True)
class Triangles:
    """A `Kernel` for a `window` of at least two tokens, and no documents. It calls `kernel` twice, on all chunks."""

    kernel: Kernel

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
        chunks, plain = _Chunks(q, block), replace(block, window=None)
        q, k, v = map(chunks.split, (q, k, v))
        out, lse, rng = self.kernel.forward(q, k, v, plain)
        edge = Mirrored(self.kernel).forward(q[chunks.rows], k[chunks.columns], v[chunks.columns], plain)
        merge_into(out[chunks.rows], lse[chunks.batch :, :, :-1], edge)
        return Attended(chunks.join(out), chunks.join(lse.permute(2, 0, 1)).permute(1, 2, 0), (rng, edge.rng))

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        chunks, plain = _Chunks(q, block), replace(block, window=None)
        rows, columns = chunks.rows, chunks.columns
        dout, q, k, v, out = map(chunks.split, (dout, q, k, v, saved.out))
        lse = chunks.split(saved.lse.permute(2, 0, 1), PADDING_LSE).permute(1, 2, 0)
        dq, dk, dv = self.kernel.backward(dout, q, k, v, plain, Attended(out, lse, saved.rng[0]))
        edge = Attended(out[rows], lse[chunks.batch :, :, :-1], saved.rng[1])
        parts = Mirrored(self.kernel).backward(dout[rows], q[rows], k[columns], v[columns], plain, edge)
        add_gradients((dq[rows], dk[columns], dv[columns]), parts)
        return chunks.join(dq), chunks.join(dk), chunks.join(dv)


class _Chunks:
    """Between `[s, b, ...]` and `[window, chunks * b, ...]`. The last chunk is padded."""

    def __init__(self, q: Tensor, block: Block) -> None:
        assert block.window is not None
        self.window, (self.tokens, self.batch) = block.window, q.shape[:2]
        self.rows, self.columns = (slice(-1), slice(self.batch, None)), (slice(1, None), slice(-self.batch))
        """The queries that see the previous chunk, and the keys that they see there."""

    def split(self, tensor: Tensor, padding: float = 0.0) -> Tensor:
        if missing := -self.tokens % self.window:
            tensor = F.pad(tensor, (*[0, 0] * (tensor.dim() - 1), 0, missing), value=padding)
        return tensor.unflatten(0, (-1, self.window)).transpose(0, 1).flatten(1, 2)

    def join(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(1, (-1, self.batch)).transpose(0, 1).flatten(0, 1)[: self.tokens]
