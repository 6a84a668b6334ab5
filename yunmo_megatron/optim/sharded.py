"""Orthogonalizing matrices that are split over ranks, as a `Plan` says.

Each bucket takes one all-to-all to bring the pieces to their owners and one to take the results back. While a
bucket is computed, the next arrives and the one before leaves, so three at most are in memory.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import torch
import torch.distributed as dist
from torch import Tensor

from yunmo_megatron.optim.coefficients import Quintic
from yunmo_megatron.optim.iteration import iterate
from yunmo_megatron.optim.operations import frobenius_norm, norm_dtype, reciprocal, scale_and_add, working_dtype
from yunmo_megatron.optim.plan import Matrix, Plan, split_by_size

_ALIGNMENT = 16
"""Elements. A piece's norm travels in a header of this size, since the piece itself is scaled to fit 16 bits."""

Bucket = Sequence[Sequence[int]]


@dataclass(frozen=True, kw_only=True)
class ShardedNewtonSchulz:
    """A piece is `[blocks, rows, columns]`: its rows may lie in equal blocks, as heads do in a fused weight."""

    matrices: Sequence[Matrix]
    plan: Plan
    group: dist.ProcessGroup | None
    quintics: Sequence[Quintic]
    bucket_elements: int
    like: Tensor
    """Gives the device and the precision."""
    read: Callable[[int], Tensor]
    """This rank's piece of a matrix."""
    write: Callable[[int, Tensor], None]
    """Takes this rank's piece of the result, as `[rows, columns]`."""

    def run(self) -> None:
        if self.group is None or self.group.size() == 1:
            for bucket in self.plan.buckets:
                self._in_place(bucket[0], None)
            return
        buckets = self.plan.buckets
        arriving, leaving = self._send(buckets[0]) if buckets else None, None
        for shared in split_by_size(self.plan.shared, self.matrices, self.bucket_elements):
            self._in_place(shared, self.group)
        for index, bucket in enumerate(buckets):
            assert arriving is not None
            current, arriving = arriving, self._send(buckets[index + 1]) if index + 1 < len(buckets) else None
            previous, leaving = leaving, self._send_back(bucket, self._compute(bucket, current()))
            if previous:
                previous()
        if leaving:
            leaving()

    def _in_place(self, indices: Sequence[int], group: dist.ProcessGroup | None) -> None:
        """Matrices that need no moving: whole here, or iterated on together with the rest of `group`."""
        for (short, long), batch in self._batches(indices):
            pieces = [self.read(index) for index in batch]
            norms = torch.stack([frobenius_norm(piece) for piece in pieces])
            if group is not None:
                dist.all_reduce(norms.square_(), group=group)
                norms.sqrt_()
            x = self._empty(len(batch), short, long // (group.size() if group else 1))
            for index, piece, slot, factor in zip(batch, pieces, x, reciprocal(norms), strict=True):
                scale_and_add(self._upright(index, slot).unflatten(0, piece.shape[:2]), piece, factor)
            del pieces
            for index, result in zip(batch, iterate(x, self.quintics, group), strict=True):
                self.write(index, self._upright(index, result))

    def _send(self, bucket: Bucket) -> Callable[[], list[dict[int, Tensor]]]:
        """Start the pieces towards their owners. The function returned gives what came from each rank."""
        rank = self._rank
        outgoing = [
            [(i, self._piece(i, rank)) for i in owned if self._sends(i, rank, owner)]
            for owner, owned in enumerate(bucket)
        ]
        incoming = [
            [(i, self._piece(i, peer)) for i in bucket[rank] if self._sends(i, peer, rank)]
            for peer in range(len(bucket))
        ]
        sent, received = (_Packet(self._empty, contents, _ALIGNMENT) for contents in (outgoing, incoming))
        for slots in sent.slots:
            for index, slot in slots.items():
                piece = self.read(index)
                norm = self._header(slot).copy_(frobenius_norm(piece))
                scale_and_add(slot[_ALIGNMENT:].view(piece.shape), piece, reciprocal(norm))
        return sent.exchange(received, self.group)

    def _compute(self, bucket: Bucket, arrived: list[dict[int, Tensor]]) -> dict[int, Tensor]:
        results: dict[int, Tensor] = {}
        for shape, batch in self._batches(bucket[self._rank]):
            x = self._empty(len(batch), *shape)
            for index, whole in zip(batch, x, strict=True):
                slots = {peer: own[index] for peer, own in enumerate(arrived) if index in own}
                norms = torch.cat([self._header(slot) for slot in slots.values()])
                places = self._places(index, self._upright(index, whole))
                for (peer, slot), factor in zip(slots.items(), norms * reciprocal(norms.norm()), strict=True):
                    scale_and_add(places[peer][None], slot[_ALIGNMENT:].view(1, *places[peer].shape), factor)
            results.update(zip(batch, iterate(x, self.quintics), strict=True))
        return results

    def _send_back(self, bucket: Bucket, results: dict[int, Tensor]) -> Callable[[], None]:
        rank = self._rank
        outgoing = [[(i, self._piece(i, peer)) for i in bucket[rank]] for peer in range(len(bucket))]
        incoming = [[(i, self._piece(i, rank)) for i in owned] for owned in bucket]
        sent, received = (_Packet(self._empty, contents, 0) for contents in (outgoing, incoming))
        for index, result in results.items():
            for slots, place in zip(sent.slots, self._places(index, self._upright(index, result)), strict=True):
                scale_and_add(slots[index].view(1, *place.shape), place[None], 1.0)
        arrive = sent.exchange(received, self.group)

        def finish() -> None:
            for slots in arrive():
                for index, slot in slots.items():
                    self.write(index, slot.view(self.matrices[index].piece(rank)))

        return finish

    @property
    def _rank(self) -> int:
        assert self.group is not None
        return self.group.rank()

    def _piece(self, index: int, rank: int) -> int:
        rows, columns = self.matrices[index].piece(rank)
        return rows * columns

    def _sends(self, index: int, rank: int, owner: int) -> bool:
        """The owner of a replicated matrix has all of it already."""
        return self._piece(index, rank) > 0 and (self.matrices[index].split is not None or rank == owner)

    def _places(self, index: int, whole: Tensor) -> Sequence[Tensor]:
        """Each rank's part of a whole matrix. The order of rows is immaterial to the iteration."""
        assert self.group is not None
        matrix = self.matrices[index]
        return [whole] * self.group.size() if matrix.split is None else whole.split(list(matrix.shares), matrix.split)

    def _batches(self, indices: Sequence[int]) -> Iterator[tuple[tuple[int, int], list[int]]]:
        return ((shape, list(same)) for shape, same in groupby(indices, lambda i: self.matrices[i].wide_shape))

    def _upright(self, index: int, wide: Tensor) -> Tensor:
        return wide.mT if self.matrices[index].tall else wide

    def _empty(self, *shape: int) -> Tensor:
        return self.like.new_empty(shape, dtype=working_dtype(self.like))

    def _header(self, slot: Tensor) -> Tensor:
        return slot[:_ALIGNMENT].view(norm_dtype(self.like))[:1]


class _Packet:
    """One side of an all-to-all: for each rank, an aligned slot for each `(matrix, elements)`."""

    def __init__(self, empty: Callable[[int], Tensor], contents: list[list[tuple[int, int]]], header: int) -> None:
        rooms = [[header + -(-size // _ALIGNMENT) * _ALIGNMENT for _, size in own] for own in contents]
        self.sizes = [sum(own) for own in rooms]
        self.buffer = empty(sum(self.sizes))
        spaces = iter(self.buffer.split([room for own in rooms for room in own]) if any(rooms) else ())
        self.slots = [{index: next(spaces)[: header + size] for index, size in own} for own in contents]

    def exchange(self, into: "_Packet", group: dist.ProcessGroup | None) -> Callable[[], list[dict[int, Tensor]]]:
        work = dist.all_to_all_single(into.buffer, self.buffer, into.sizes, self.sizes, group, async_op=True)

        def arrive() -> list[dict[int, Tensor]]:
            work.wait()
            return into.slots

        return arrive
