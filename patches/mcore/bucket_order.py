"""Starting the overlapped reductions of gradients in one order on every rank.

Megatron starts a bucket's collective as soon as the bucket is full. The order in which they fill can depend on a
rank's own data: on how many tokens it has, or each of its experts gets. Collectives pair up by order alone, so two
ranks would then sum different buckets, with no error if those are of one size.
"""

from collections import deque
from typing import Any


class BucketQueue:
    """The bucket groups of one data-parallel wrapper, last layers first."""

    def __init__(self, wrapper: Any) -> None:
        place = {weight: index for index, weight in enumerate(wrapper.module.parameters())}
        groups = [*wrapper.bucket_groups, *wrapper.expert_parallel_bucket_groups]
        self.order = sorted(groups, key=lambda group: min(place[weight] for weight in group.params), reverse=True)
        for group in groups:
            group.yunmo_queue = self
        self.begin_step()

    def begin_step(self) -> None:
        self.waiting, self.full = deque(self.order), set[Any]()

    def start_in_turn(self, group: Any, force_all_reduce: bool) -> None:
        """`group` is full. One that has never had a gradient is not waited for: Megatron starts it at the end."""
        self.full.add(group)
        while self.waiting and (self.waiting[0] in self.full or self.waiting[0].is_first_batch):
            self._pass_the_first(force_all_reduce)

    def start_the_rest(self, force_all_reduce: bool) -> None:
        """After the backward pass: those that are full, but behind one whose weights this step did not use."""
        while self.waiting:
            self._pass_the_first(force_all_reduce)

    def _pass_the_first(self, force_all_reduce: bool) -> None:
        if (first := self.waiting.popleft()) in self.full:
            first.start_grad_sync(force_all_reduce=force_all_reduce)
