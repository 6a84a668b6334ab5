"""Ring attention (arXiv:2310.01889): context parallelism in which keys and values move between ranks.

Each rank keeps its queries, attends to one rank's keys and values per turn, and merges the partial outputs by
their log-sum-exp. At turn t it receives directly from the rank t places before it, rather than through its
neighbour. The traffic is the same, and keys need not pass through ranks whose queries cannot attend to them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.attention.block import Attended, Block, Kernel, add_gradients
from yunmo_megatron.attention.fused import check_shapes, checked_window
from yunmo_megatron.attention.max_logits import MaxLogits
from yunmo_megatron.attention.merge import Merged
from yunmo_megatron.attention.ring_plan import Tile, plan_tiles, plan_transfer
from yunmo_megatron.sequence import Documents, zigzag_chunks


class RingAttention(nn.Module):
    """Causal attention over a sequence that is sharded over `group` in Megatron's zigzag layout.

    For hybrid context parallelism, make it the `core` of a `UlyssesAttention` over neighbouring ranks.

    Args:
        group: The ranks that share the sequence.
        scale: The factor on the logits. None means `d ** -0.5`.
        dropout: The probability of dropping an attention weight, in training mode.
        adaptive: Send a rank only the keys of documents in which it has queries.
        window: A sliding window, as for `FusedAttention`. Keys outside it are neither sent nor multiplied.
    """

    def __init__(
        self,
        group: dist.ProcessGroup,
        *,
        scale: float | None = None,
        dropout: float = 0.0,
        adaptive: bool = False,
        window: int | None = None,
    ) -> None:
        super().__init__()
        self.group, self.scale, self.dropout, self.adaptive = group, scale, dropout, adaptive
        self.window, self._connected = checked_window(window), False

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        documents: Documents | None = None,
        max_logits: MaxLogits | None = None,
    ) -> Tensor:
        """The attention output for this rank's `s` tokens, `[s, b, h, dv]`. Every rank of the group must call it.

        Args:
            query: `[s, b, h, d]`: this rank's shard, as from `zigzag_shard`.
            key: `[s, b, h_kv, d]`, sharded likewise.
            value: `[s, b, h_kv, dv]`, sharded likewise.
            documents: The packed documents of the whole sequence, with `zigzag="sample"`.
            max_logits: Updated with the logits of this rank's queries only; take the maximum over the group.
        """
        total = len(query) * self.group.size()
        check_shapes(query, key, value, documents, total)
        if documents is not None and documents.zigzag != "sample":
            raise ValueError(
                "ring attention needs the whole sample zigzagged, not each document: build cu_seqlens with "
                "Documents.tagged, or use Ulysses alone"
            )
        if not self._connected:
            # NCCL needs every rank to take part in a group's first operation, and a turn may involve only some.
            dist.all_reduce(query.new_zeros(1), group=self.group)
            self._connected = True
        block = Block(
            scale=query.shape[-1] ** -0.5 if self.scale is None else self.scale,
            causal=True,
            documents=documents,
            window=self.window,
            dropout=self.dropout if self.training else 0.0,
        )
        ring = _Ring(self.group, documents or Documents((0, total)), block, self.adaptive)
        return _RingAttention.apply(query, key, value, ring, max_logits)


@dataclass(frozen=True)
class _Ring:
    """One rank's schedule for one attention call. All ranges count tokens of the whole sequence."""

    group: dist.ProcessGroup
    documents: Documents
    block: Block
    adaptive: bool

    @property
    def local_chunks(self) -> Sequence[range]:
        return zigzag_chunks(self.documents.total, self.group.rank(), self.group.size())

    def peer(self, offset: int) -> int:
        return (self.group.rank() + offset) % self.group.size()

    def received_ranges(self, turn: int) -> list[range]:
        return plan_transfer(
            self.documents, self.peer(0), self.peer(-turn), self.group.size(), self.adaptive, self.block.window
        )

    def sent_ranges(self, turn: int) -> list[range]:
        return plan_transfer(
            self.documents, self.peer(turn), self.peer(0), self.group.size(), self.adaptive, self.block.window
        )

    def start_exchange(self, sent: Tensor, offset: int, tokens: int) -> Callable[[], Tensor]:
        """Start sending to the rank `offset` ahead, and receiving `tokens` tokens from the rank as far behind."""
        received = sent.new_empty(tokens, *sent.shape[1:])
        operations = [
            dist.P2POp(operation, tensor, dist.get_global_rank(self.group, self.peer(side)), self.group)
            for operation, tensor, side in ((dist.isend, sent, offset), (dist.irecv, received, -offset))
            if len(tensor)
        ]
        works = dist.batch_isend_irecv(operations) if operations else []

        def finish() -> Tensor:
            for work in works:
                work.wait()
            operations.clear()  # referenced until here, so that the buffers outlive the transfer
            return received

        return finish

    def turns(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Sequence[range], Tensor, Tensor]]:
        """Yield each turn's index, token ranges, keys and values, while the next turn's transfer runs."""
        key_ranges: Sequence[range] = self.local_chunks
        keys, values = k, v
        for turn in range(1, self.group.size()):
            rows = [_locate(token_range, self.local_chunks) for token_range in self.sent_ranges(turn)] or [slice(0, 0)]
            sent = torch.cat([torch.cat([k[row], v[row]], dim=-1) for row in rows])
            wait = self.start_exchange(sent, turn, sum(map(len, self.received_ranges(turn))))
            yield turn - 1, key_ranges, keys, values
            key_ranges = self.received_ranges(turn)
            keys, values = wait().split([k.shape[-1], v.shape[-1]], dim=-1)
        yield self.group.size() - 1, key_ranges, keys, values

    def tiles(self, turn: int, key_ranges: Sequence[range]) -> Iterator[tuple[slice, slice, Block]]:
        """Yield each tile's slice of this rank's queries, its slice of the turn's keys, and its kernel settings."""
        for tile in plan_tiles(self.documents, self.peer(0), self.peer(-turn), self.group.size(), self.block.window):
            yield _locate(tile.queries, self.local_chunks), _locate(tile.keys, key_ranges), self._block(tile)

    def _block(self, tile: Tile) -> Block:
        if not tile.diagonal:
            whole_chunks = len(tile.queries) == len(tile.keys) == len(self.local_chunks[0])
            recurring = whole_chunks or len(self.documents) == 1
            return replace(
                self.block, causal=tile.edge, mirrored=tile.edge, documents=None, window=None, recurring=recurring
            )
        window = self.documents.window(tile.keys.start, tile.keys.stop)
        return replace(self.block, documents=window if len(window) > 1 else None)


def _locate(tokens: range, stored_ranges: Sequence[range]) -> slice:
    """The slice at which `tokens` lie in a tensor that concatenates `stored_ranges`."""
    offset = 0
    for token_range in stored_ranges:
        if tokens.start in token_range:
            return slice(offset + tokens.start - token_range.start, offset + tokens.stop - token_range.start)
        offset += len(token_range)
    raise AssertionError(f"{tokens} is not within {stored_ranges}")


class _RingContext(FunctionCtx):
    saved_tensors: tuple[Tensor, ...]
    ring: _Ring
    calls: list[tuple[Kernel, object]]
    """Each tile's kernel, and the random state of its dropout."""


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: _RingContext, q: Tensor, k: Tensor, v: Tensor, ring: _Ring, max_logits: MaxLogits | None
    ) -> Tensor:
        ctx.ring, merged = ring, Merged(q, v)
        for turn, key_ranges, keys, values in ring.turns(k, v):
            for rows, columns, block in ring.tiles(turn, key_ranges):
                merged.add(rows, keys[columns], values[columns], block, max_logits)
        out, lse, ctx.calls = merged.result()
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: _RingContext, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        ring, calls, widths = ctx.ring, iter(ctx.calls), [k.shape[-1], v.shape[-1]]
        dq = torch.zeros_like(q, dtype=lse.dtype)
        local_dkv = dq.new_zeros((*k.shape[:3], sum(widths)))

        def add_returned_gradients(turn: int, wait: Callable[[], Tensor]) -> None:
            token_ranges = ring.sent_ranges(turn)
            parts = wait().split(list(map(len, token_ranges))) if token_ranges else wait()[:0]
            for token_range, part in zip(token_ranges, parts, strict=True):
                local_dkv[_locate(token_range, ring.local_chunks)] += part

        returning = None
        for turn, key_ranges, keys, values in ring.turns(k, v):
            dkv = local_dkv.new_zeros((len(keys), *local_dkv.shape[1:])) if turn else local_dkv
            for rows, columns, block in ring.tiles(turn, key_ranges):
                kernel, rng = next(calls)
                saved = Attended(out, lse, None).of_block(rows, rng)
                parts = kernel.backward(dout[rows], q[rows], keys[columns], values[columns], block, saved)
                add_gradients((dq[rows], *dkv[columns].split(widths, dim=-1)), parts)
            if returning:
                add_returned_gradients(*returning)
            if turn:
                returning = turn, ring.start_exchange(dkv.to(k.dtype), -turn, sum(map(len, ring.sent_ranges(turn))))
        if returning:
            add_returned_gradients(*returning)
        dk, dv = local_dkv.split(widths, dim=-1)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None
