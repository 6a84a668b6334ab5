"""Starting the overlapped reductions of gradients in one order on every rank.

Megatron starts a bucket's collective as soon as the bucket is full. The order in which they fill can depend on a
rank's own data: on how many tokens it has, or each of its experts gets. Collectives pair up by order alone, so two
ranks would then sum different buckets, with no error if those are of one size.
"""

from __future__ import annotations

from collections import deque
from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakSet, ref

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup as BucketGroup


class BucketQueue:
    """The bucket groups of one data-parallel wrapper, last layers first. It does not keep their buffers alive."""

    def __init__(self, groups: list[BucketGroup]) -> None:
        self.order = [ref(group) for group in groups]
        self.reset()

    def reset(self) -> None:
        self.waiting = deque(self.order)
        self.full: WeakSet[BucketGroup] = WeakSet()

    def mark_full(self, group: BucketGroup, force_all_reduce: bool) -> None:
        """Start the reductions whose turn has come. Megatron itself starts one that has never had a gradient."""
        self.full.add(group)
        while self.waiting and (first := self.waiting[0]()) and (first in self.full or first.is_first_batch):
            self._pop(force_all_reduce)

    def flush(self, force_all_reduce: bool) -> None:
        """After the backward pass: start those that are full, but behind one whose weights this step did not use."""
        while self.waiting:
            self._pop(force_all_reduce)

    def _pop(self, force_all_reduce: bool) -> None:
        if (first := self.waiting.popleft()()) and first in self.full:
            first.start_grad_sync(force_all_reduce=force_all_reduce)


class BucketQueues(WeakKeyDictionary[object, BucketQueue]):
    """The queue of each data-parallel wrapper, found by the wrapper or by any of its bucket groups."""

    def add(self, wrapper: DistributedDataParallel) -> None:
        place = {weight: index for index, weight in enumerate(wrapper.module.parameters())}
        groups = [*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups]
        groups.sort(key=lambda group: min(place[weight] for weight in group.params), reverse=True)
        self.update(dict.fromkeys([wrapper, *groups], BucketQueue(groups)))
