"""Causal attention over one long document, a segment of its tokens at a time.

A segment's queries attend to its own keys and to those of each earlier segment, and the partial outputs are merged by
their log-sum-exp. Only the keys and values, and their gradients, are ever as long as the document.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.attention.block import Attended, Block, add_gradients
from yunmo_megatron.attention.max_logits import MaxLogits
from yunmo_megatron.attention.merge import Merged
from yunmo_megatron.attention.ring_plan import within_window


@dataclass
class _Earlier:
    tokens: range
    k: Tensor
    v: Tensor
    gradients: tuple[Tensor, Tensor] | None = None
    """What later queries have sent back. It is in the keys' own precision: the far segments, whose terms are the
    smallest, come first, and fp32 would double the largest tensor of a run."""


class History:
    """The keys and values of a document's earlier segments, for a scan that makes three passes over them.

    1. Forward, without gradients: `attend` to each segment in order. The last one empties the history.
    2. When the backward pass begins: `attend` to all but the last in order, without gradients. That only refills it.
    3. Last to first: `attend` to each segment with gradients, and go backward through it at once.

    Args:
        tokens: The document's place in the sequence.
    """

    def __init__(self, tokens: range) -> None:
        self.tokens, self._refilling = tokens, False
        self._earlier: dict[int, _Earlier] = {}

    def attend(
        self, segment: range, q: Tensor, k: Tensor, v: Tensor, block: Block, max_logits: MaxLogits | None = None
    ) -> Tensor:
        """The output for the tokens `segment` of the sequence. The rest is as for `Kernel.forward`, with no dropout."""
        if torch.is_grad_enabled():
            self._earlier[segment.start] = replace(self._own(segment, k, v), k=k.detach(), v=v.detach())
            return _Segment.apply(q, k, v, self, segment, block)
        self._own(segment, k.contiguous(), v.contiguous())
        if self._refilling:
            return q.new_zeros(*q.shape[:3], v.shape[3])
        out = self._forward(segment, q, block, max_logits).out
        if segment.stop == self.tokens.stop:
            self._earlier, self._refilling = {}, True
        return out

    def _own(self, segment: range, k: Tensor, v: Tensor) -> _Earlier:
        held = sum(len(earlier.tokens) for start, earlier in self._earlier.items() if start < segment.start)
        if held != segment.start - self.tokens.start:
            raise RuntimeError(f"the segment {segment} came before the earlier ones of its document, {self.tokens}")
        return self._earlier.setdefault(segment.start, _Earlier(segment, k, v))

    def _tiles(self, segment: range, block: Block) -> Iterator[tuple[slice, _Earlier, slice, Block]]:
        """Each kernel call's queries, the segment and the slice of its keys, and its settings."""
        own, full = self._earlier[segment.start], len(self._earlier[self.tokens.start].tokens)
        yield slice(None), own, slice(None), replace(block, recurring=block.recurring or len(segment) == full)
        for earlier in (earlier for earlier in self._earlier.values() if earlier.tokens.start < segment.start):
            for tile in within_window(segment, earlier.tokens, block.window or len(self.tokens)):
                recurring = block.recurring or len(tile.queries) == len(tile.keys) == full
                settings = replace(block, causal=tile.edge, mirrored=tile.edge, window=None, recurring=recurring)
                yield _within(tile.queries, segment), earlier, _within(tile.keys, earlier.tokens), settings

    def _forward(self, segment: range, q: Tensor, block: Block, max_logits: MaxLogits | None) -> Attended:
        merged = Merged(q, self._earlier[segment.start].v)
        with torch.autocast(q.device.type, enabled=False):
            for rows, source, columns, settings in self._tiles(segment, block):
                merged.add(rows, source.k[columns], source.v[columns], settings, max_logits)
        return merged.result()

    def _backward(self, segment: range, dout: Tensor, q: Tensor, block: Block, whole: Attended) -> tuple[Tensor, ...]:
        dq = torch.zeros_like(q, dtype=whole.lse.dtype)
        for (rows, source, columns, settings), (kernel, rng) in zip(
            self._tiles(segment, block), whole.rng, strict=True
        ):
            saved = whole.of_block(rows, rng)
            parts = kernel.backward(dout[rows], q[rows], source.k[columns], source.v[columns], settings, saved)
            dk, dv = source.gradients = source.gradients or (torch.zeros_like(source.k), torch.zeros_like(source.v))
            add_gradients((dq[rows], dk[columns], dv[columns]), parts)
        return dq.to(q.dtype), *(self._earlier.pop(segment.start).gradients or ())


def _within(tokens: range, segment: range) -> slice:
    return slice(tokens.start - segment.start, tokens.stop - segment.start)


class _Context(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    history: History
    segment: range
    block: Block
    calls: object


class _Segment(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _Context, q: Tensor, k: Tensor, v: Tensor, history: History, segment: range, block: Block
    ) -> Tensor:
        out, lse, ctx.calls = history._forward(segment, q, block, None)
        ctx.history, ctx.segment, ctx.block = history, segment, block
        ctx.save_for_backward(q, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _Context, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, out, lse = ctx.saved_tensors
        return *ctx.history._backward(ctx.segment, dout, q, ctx.block, Attended(out, lse, ctx.calls)), None, None, None
