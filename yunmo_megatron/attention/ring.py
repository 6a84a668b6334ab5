"""Ring attention (arXiv:2310.01889): queries stay, keys and values visit, results merge by log-sum-exp.

At turn t a rank gets keys straight from the rank t places before it, not by relay. That is the same traffic,
and it lets keys skip the ranks that cannot see them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from yunmo_megatron.attention.block import Attended, Block
from yunmo_megatron.attention.fused import check_shapes, kernel_for
from yunmo_megatron.attention.max_logits import MaxLogits
from yunmo_megatron.attention.ring_plan import Tile, plan_tiles, plan_transfer
from yunmo_megatron.sequence import Documents, zigzag_chunks


class RingAttention(nn.Module):
    """Causal attention over a sequence whose zigzag chunks are spread over `group`.

    As the core of a `UlyssesAttention` over neighbouring ranks, it gives the hybrid of the two.

    Args:
        adaptive: Send a rank only the keys that its documents can see.
    """

    def __init__(
        self, group: dist.ProcessGroup, *, scale: float | None = None, dropout: float = 0.0, adaptive: bool = False
    ) -> None:
        super().__init__()
        self.group, self.scale, self.dropout, self.adaptive = group, scale, dropout, adaptive
        self._connected = False

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        *,
        documents: Documents | None = None,
        max_logits: MaxLogits | None = None,
    ) -> Tensor:
        """As `FusedAttention`. `documents` describes the whole sequence; `max_logits` sees this rank's queries."""
        total = len(query) * self.group.size()
        check_shapes(query, key, value, documents, total)
        if documents is not None and documents.zigzag != "sample":
            raise ValueError(
                "ring attention needs the whole sample zigzagged, not each document: build cu_seqlens with "
                "Documents.tagged, or use Ulysses alone"
            )
        if not self._connected:
            # NCCL sets a group up at its first use, which needs every rank; a turn may involve only some.
            dist.all_reduce(query.new_zeros(1), group=self.group)
            self._connected = True
        block = Block(
            scale=query.shape[-1] ** -0.5 if self.scale is None else self.scale,
            causal=True,
            documents=documents,
            dropout=self.dropout if self.training else 0.0,
        )
        ring = _Ring(self.group, documents or Documents((0, total)), block, self.adaptive)
        return _RingAttention.apply(query, key, value, ring, max_logits)


@dataclass(frozen=True)
class _Ring:
    group: dist.ProcessGroup
    documents: Documents
    block: Block
    adaptive: bool

    @property
    def own(self) -> Sequence[range]:
        return zigzag_chunks(self.documents.total, self.group.rank(), self.group.size())

    def peer(self, offset: int) -> int:
        return (self.group.rank() + offset) % self.group.size()

    def borrowed(self, turn: int) -> list[range]:
        return plan_transfer(self.documents, self.peer(0), self.peer(-turn), self.group.size(), self.adaptive)

    def lent(self, turn: int) -> list[range]:
        return plan_transfer(self.documents, self.peer(turn), self.peer(0), self.group.size(), self.adaptive)

    def swap(self, sent: Tensor, offset: int, tokens: int) -> Callable[[], Tensor]:
        """Start sending to the rank `offset` ahead and receiving `tokens` from the one as far behind."""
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
            operations.clear()  # held until here, so that the buffers outlive the transfer
            return received

        return finish

    def turns(self, k: Tensor, v: Tensor) -> Iterator[tuple[int, Sequence[range], Tensor, Tensor]]:
        """Each turn's keys and values, and the stretches that they are. The next turn's are under way."""
        held: Sequence[range] = self.own
        keys, values = k, v
        for turn in range(1, self.group.size()):
            rows = [_locate(stretch, self.own) for stretch in self.lent(turn)] or [slice(0, 0)]
            sent = torch.cat([torch.cat([k[row], v[row]], dim=-1) for row in rows])
            arrive = self.swap(sent, turn, sum(map(len, self.borrowed(turn))))
            yield turn - 1, held, keys, values
            held = self.borrowed(turn)
            keys, values = arrive().split([k.shape[-1], v.shape[-1]], dim=-1)
        yield self.group.size() - 1, held, keys, values

    def tiles(self, turn: int, held: Sequence[range]) -> Iterator[tuple[slice, slice, Block]]:
        """Each tile's rows of this rank's queries and of the turn's keys."""
        for tile in plan_tiles(self.documents, self.peer(0), self.peer(-turn), self.group.size()):
            yield _locate(tile.queries, self.own), _locate(tile.keys, held), self._block(tile)

    def _block(self, tile: Tile) -> Block:
        if not tile.diagonal:
            whole_chunks = len(tile.queries) == len(tile.keys) == len(self.own[0])
            return replace(self.block, causal=False, documents=None, recurring=whole_chunks)
        window = self.documents.window(tile.keys.start, tile.keys.stop)
        return replace(self.block, documents=window if len(window) > 1 else None)


def _locate(tokens: range, held: Sequence[range]) -> slice:
    """Where `tokens` lie in a tensor that is the stretches `held`, end to end."""
    offset = 0
    for stretch in held:
        if tokens.start in stretch:
            return slice(offset + tokens.start - stretch.start, offset + tokens.stop - stretch.start)
        offset += len(stretch)
    raise AssertionError(f"{tokens} is not within {held}")


class _RingAttention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, ring: _Ring, max_logits: MaxLogits | None) -> Tensor:
        wide = torch.promote_types(q.dtype, torch.float32)
        out = q.new_zeros((*q.shape[:3], v.shape[-1]), dtype=wide)
        lse = q.new_full((q.shape[1], q.shape[2], len(q)), -torch.inf, dtype=wide)
        ctx.ring, ctx.calls = ring, []
        for turn, held, keys, values in ring.turns(k, v):
            for rows, columns, block in ring.tiles(turn, held):
                kernel = kernel_for(q[rows], keys[columns], values[columns], block)
                part = kernel.forward(q[rows], keys[columns], values[columns], block)
                if max_logits is not None:
                    max_logits.observe(q[rows], keys[columns], part.lse, block)
                share = torch.sigmoid(part.lse - lse[..., rows]).permute(2, 0, 1)[..., None]
                out[rows].lerp_(part.out.to(wide), share)
                lse[..., rows] = torch.logaddexp(lse[..., rows], part.lse)
                ctx.calls.append((kernel, part.rng))
        out = out.to(q.dtype)
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, out, lse = ctx.saved_tensors
        ring, calls, widths = ctx.ring, iter(ctx.calls), [k.shape[-1], v.shape[-1]]
        dq = torch.zeros_like(q, dtype=lse.dtype)
        own = dq.new_zeros((*k.shape[:3], sum(widths)))

        def collect(turn: int, arrive: Callable[[], Tensor]) -> None:
            stretches = ring.lent(turn)
            parts = arrive().split(list(map(len, stretches))) if stretches else arrive()[:0]
            for stretch, part in zip(stretches, parts, strict=True):
                own[_locate(stretch, ring.own)] += part

        returning = None
        for turn, held, keys, values in ring.turns(k, v):
            dkv = own.new_zeros((len(keys), *own.shape[1:])) if turn else own
            for rows, columns, block in ring.tiles(turn, held):
                kernel, rng = next(calls)
                saved = Attended(out[rows], lse[..., rows], rng)
                parts = kernel.backward(dout[rows], q[rows], keys[columns], values[columns], block, saved)
                for total, part in zip((dq[rows], *dkv[columns].split(widths, dim=-1)), parts, strict=True):
                    total += part
            if returning:
                collect(*returning)
            if turn:
                returning = turn, ring.swap(dkv.to(k.dtype), -turn, sum(map(len, ring.lent(turn))))
        if returning:
            collect(*returning)
        dk, dv = own.split(widths, dim=-1)
        return dq.to(q.dtype), dk.to(k.dtype), dv.to(v.dtype), None, None
