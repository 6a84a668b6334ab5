"""Overlapped gradient reductions start in the same order on every rank. `mcore.bucket_order` says why."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import DATA_PARALLEL
from yunmo_patches.mcore.bucket_order import BucketQueues

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup

changes = Changes()
_BUCKET_GROUP = "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBucketGroup"
_NAME = "order_buckets"


@changes.after(f"{DATA_PARALLEL}.__init__", proof=False, name=_NAME)
def create_bucket_queue(wrapper: DistributedDataParallel, settings: Settings) -> None:
    if wrapper.ddp_config.overlap_grad_reduce and settings.options["ordered_buckets"]:
        settings.store(BucketQueues).add(wrapper)


@changes.wrap(f"{DATA_PARALLEL}.finish_grad_sync", proof=False, name=_NAME)
def flush_bucket_queue(
    original: Callable[..., None], settings: Settings, self: DistributedDataParallel, force_all_reduce: bool = False
) -> None:
    if queue := settings.store(BucketQueues).get(self):
        queue.flush(force_all_reduce)
    original(self, force_all_reduce)


@changes.before(f"{_BUCKET_GROUP}.reset", "self", proof=False, name=_NAME)
def reset_bucket_queue(arguments: dict[str, Any], settings: Settings) -> None:
    if queue := settings.store(BucketQueues).get(arguments["self"]):
        queue.reset()


@changes.rewrite(
    f"{_BUCKET_GROUP}.register_grad_ready",
    "self.start_grad_sync(force_all_reduce=force_all_reduce)",
    becomes="reduce_in_order(self, force_all_reduce)",
    proof=False,
    name=_NAME,
)
def reduce_in_order(settings: Settings, group: _ParamAndGradBucketGroup, force_all_reduce: bool) -> None:
    if queue := settings.store(BucketQueues).get(group):
        queue.mark_full(group, force_all_reduce)
    else:
        group.start_grad_sync(force_all_reduce=force_all_reduce)
