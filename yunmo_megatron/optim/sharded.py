"""Orthogonalizing matrices that are sharded over ranks, according to an `OrthogonalizationPlan`.

For each bucket, one all-to-all sends the shards to the matrices' owners, and a second returns the results. Computing
a bucket overlaps the arrival of the next and the return of the previous, so at most three are in memory.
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
from yunmo_megatron.optim.plan import Matrix, OrthogonalizationPlan, split_by_size

_ALIGNMENT = 16
"""In elements. Also the size of the header that carries a shard's norm, since shards are normalized to fit 16 bits."""

Bucket = Sequence[Sequence[int]]
"""For each rank, the indices of the matrices that it owns."""


@dataclass(frozen=True, kw_only=True)
class ShardedNewtonSchulz:
    """One optimizer step's Newton-Schulz iteration on a set of sharded matrices.

    Args:
        matrices: The logical matrices, in the same order on every rank.
        plan: From `plan_matrices`, for these matrices and the size of `group`.
        group: The ranks over which they are sharded. None means this rank alone.
        quintics: The coefficients of each step.
        bucket_elements: The most elements of shared matrices to process at one time.
        like: Any tensor with the device and dtype of the matrices.
        read: Given a matrix's index, returns this rank's shard as `[blocks, rows, columns]` (see `Part.of`).
        write: Takes a matrix's index and this rank's shard of the result, as `[blocks * rows, columns]`.
    """

    matrices: Sequence[Matrix]
    plan: OrthogonalizationPlan
    group: dist.ProcessGroup | None
    quintics: Sequence[Quintic]
    bucket_elements: int
    like: Tensor
    read: Callable[[int], Tensor]
    write: Callable[[int, Tensor], None]

    def run(self) -> None:
        """Orthogonalize every matrix, and pass each result to `write`. Every rank of the group must call it."""
        if self.group is None or self.group.size() == 1:
            for bucket in self.plan.buckets:
                self._iterate_locally(bucket[0], None)
            return
        buckets = self.plan.buckets
        arriving, leaving = self._send_to_owners(buckets[0]) if buckets else None, None
        for shared in split_by_size(self.plan.shared, self.matrices, self.bucket_elements):
            self._iterate_locally(shared, self.group)
        for index, bucket in enumerate(buckets):
            assert arriving is not None
            current, arriving = arriving, self._send_to_owners(buckets[index + 1]) if index + 1 < len(buckets) else None
            previous, leaving = leaving, self._send_back(bucket, self._compute(bucket, current()))
            if previous:
                previous()
        if leaving:
            leaving()

    def _iterate_locally(self, indices: Sequence[int], group: dist.ProcessGroup | None) -> None:
        """Orthogonalize matrices that are not sent to an owner: whole on this rank, or shared by all of `group`."""
        for (short, long), batch in self._same_shape_batches(indices):
            pieces = [self.read(index) for index in batch]
            norms = torch.stack([frobenius_norm(piece) for piece in pieces])
            if group is not None:
                dist.all_reduce(norms.square_(), group=group)
                norms.sqrt_()
            x = self._empty(len(batch), short, long // (group.size() if group else 1))
            for index, piece, slot, factor in zip(batch, pieces, x, reciprocal(norms), strict=True):
                scale_and_add(self._as_stored(index, slot).unflatten(0, piece.shape[:2]), piece, factor)
            del pieces
            for index, result in zip(batch, iterate(x, self.quintics, group), strict=True):
                self.write(index, self._as_stored(index, result))

    def _send_to_owners(self, bucket: Bucket) -> Callable[[], list[dict[int, Tensor]]]:
        """Start sending the shards to their owners. The returned function waits, and gives what each rank sent here."""
        rank = self._rank
        outgoing = [
            [(i, self._shard_elements(i, rank)) for i in owned if self.matrices[i].sends(rank, owner)]
            for owner, owned in enumerate(bucket)
        ]
        incoming = [
            [(i, self._shard_elements(i, peer)) for i in bucket[rank] if self.matrices[i].sends(peer, rank)]
            for peer in range(len(bucket))
        ]
        sent, received = (_ExchangeBuffer(self._empty, contents, _ALIGNMENT) for contents in (outgoing, incoming))
        for slots in sent.slots:
            for index, slot in slots.items():
                piece = self.read(index)
                norm = self._header(slot).copy_(frobenius_norm(piece))
                scale_and_add(slot[_ALIGNMENT:].view(piece.shape), piece, reciprocal(norm))
        return sent.exchange(received, self.group)

    def _compute(self, bucket: Bucket, arrived: list[dict[int, Tensor]]) -> dict[int, Tensor]:
        results: dict[int, Tensor] = {}
        for shape, batch in self._same_shape_batches(bucket[self._rank]):
            x = self._empty(len(batch), *shape)
            for index, whole in zip(batch, x, strict=True):
                slots = {peer: peer_slots[index] for peer, peer_slots in enumerate(arrived) if index in peer_slots}
                norms = torch.cat([self._header(slot) for slot in slots.values()])
                places = self._shard_views(index, self._as_stored(index, whole))
                for (peer, slot), factor in zip(slots.items(), norms * reciprocal(norms.norm()), strict=True):
                    scale_and_add(places[peer][None], slot[_ALIGNMENT:].view(1, *places[peer].shape), factor)
            results.update(zip(batch, iterate(x, self.quintics), strict=True))
        return results

    def _send_back(self, bucket: Bucket, results: dict[int, Tensor]) -> Callable[[], None]:
        rank = self._rank
        incoming = [[(i, self._shard_elements(i, rank)) for i in owned] for owned in bucket]
        received = _ExchangeBuffer(self._empty, incoming, 0)
        if all(self.matrices[i].replicated for owned in bucket for i in owned):  # one copy then serves every peer
            for index, result in results.items():
                whole = self._as_stored(index, result)[None]
                scale_and_add(received.slots[rank][index].view(whole.shape), whole, 1.0)
            wait = received.broadcast(self.group)
        else:
            outgoing = [[(i, self._shard_elements(i, peer)) for i in bucket[rank]] for peer in range(len(bucket))]
            sent = _ExchangeBuffer(self._empty, outgoing, 0)
            for index, result in results.items():
                places = self._shard_views(index, self._as_stored(index, result))
                for slots, place in zip(sent.slots, places, strict=True):
                    scale_and_add(slots[index].view(1, *place.shape), place[None], 1.0)
            wait = sent.exchange(received, self.group)

        def finish() -> None:
            for slots in wait():
                for index, slot in slots.items():
                    self.write(index, slot.view(self.matrices[index].piece(rank)))

        return finish

    @property
    def _rank(self) -> int:
        assert self.group is not None
        return self.group.rank()

    def _shard_elements(self, index: int, rank: int) -> int:
        rows, columns = self.matrices[index].piece(rank)
        return rows * columns

    def _shard_views(self, index: int, whole: Tensor) -> Sequence[Tensor]:
        """Each rank's view into a gathered matrix. Rows are in rank order, which does not affect the result."""
        assert self.group is not None
        tiles = self.matrices[index].tiles(self.group.size())
        return [whole[rows.start : rows.stop, columns.start : columns.stop] for rows, columns in tiles]

    def _same_shape_batches(self, indices: Sequence[int]) -> Iterator[tuple[tuple[int, int], list[int]]]:
        return ((shape, list(same)) for shape, same in groupby(indices, lambda i: self.matrices[i].wide_shape))

    def _as_stored(self, index: int, wide: Tensor) -> Tensor:
        """A view of `wide` in the matrix's stored orientation."""
        return wide.mT if self.matrices[index].tall else wide

    def _empty(self, *shape: int) -> Tensor:
        return self.like.new_empty(shape, dtype=working_dtype(self.like))

    def _header(self, slot: Tensor) -> Tensor:
        return slot[:_ALIGNMENT].view(norm_dtype(self.like))[:1]


class _ExchangeBuffer:
    """The send or receive buffer of an all-to-all, with an aligned slot for each rank's `(matrix index, elements)`."""

    def __init__(self, empty: Callable[[int], Tensor], contents: list[list[tuple[int, int]]], header: int) -> None:
        slot_sizes = [[header + -(-size // _ALIGNMENT) * _ALIGNMENT for _, size in entries] for entries in contents]
        self.sizes = [sum(peer_sizes) for peer_sizes in slot_sizes]
        self.buffer = empty(sum(self.sizes))
        spaces = iter(
            self.buffer.split([slot_size for peer_sizes in slot_sizes for slot_size in peer_sizes])
            if any(slot_sizes)
            else ()
        )
        self.slots = [{index: next(spaces)[: header + size] for index, size in entries} for entries in contents]

    def exchange(
        self, into: "_ExchangeBuffer", group: dist.ProcessGroup | None
    ) -> Callable[[], list[dict[int, Tensor]]]:
        work = dist.all_to_all_single(into.buffer, self.buffer, into.sizes, self.sizes, group, async_op=True)
        return lambda: into._after([work])

    def broadcast(self, group: dist.ProcessGroup | None) -> Callable[[], list[dict[int, Tensor]]]:
        """Start sending this rank's own slots to all others, and receiving theirs."""
        filled = [(peer, space) for peer, space in enumerate(self.buffer.split(self.sizes)) if len(space)]
        works = [dist.broadcast(space, group=group, group_src=peer, async_op=True) for peer, space in filled]
        return lambda: self._after(works)

    def _after(self, works: Sequence[dist.Work]) -> list[dict[int, Tensor]]:
        for work in works:
            work.wait()
        return self.slots
