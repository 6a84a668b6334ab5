"""The ranks of a job meet in torchrun's key-value store, before any process group exists."""

import os
import secrets
from collections.abc import Callable, Mapping
from contextlib import suppress
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import RankMismatchError
from yunmo_megatron.registry.agreement import absence_error, absent_ranks, agree, wait_until

if TYPE_CHECKING:
    from torch.distributed import Store

_PARTING_SECONDS = 2


def rank() -> int:
    return int(os.environ.get("RANK", 0))


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1))


def spans_nodes() -> bool:
    return world_size() > int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))


def join_attempt(store: "Store", own_rank: int, ranks: int, timeout_seconds: float) -> str:
    """A name that all ranks of this attempt share, and no earlier attempt had. Rank 0 waits for all others.

    The store may outlive a restart, and nodes count restarts differently. So rank 0 answers each rank's own fresh
    token, which no stale key can do.
    """
    token = secrets.token_hex(8)
    if own_rank > 0:
        store.append("yunmo/hellos", f"{token} ")  # type: ignore[attr-defined]
        if not wait_until(lambda: store.check([f"yunmo/welcome/{token}"]), timeout_seconds, ranks):
            raise absence_error([0], timeout_seconds)
        attempt = store.get(f"yunmo/welcome/{token}").decode()
        store.set(f"{attempt}/here/{own_rank}", "")
        store.add(f"{attempt}/here", 1)
        return attempt
    attempt, answered = f"yunmo/{token}", set[str]()
    store.append("yunmo/hellos", " ")  # type: ignore[attr-defined]

    def all_here() -> bool:
        if new := set(store.get("yunmo/hellos").decode().split()) - answered:
            store.multi_set([f"yunmo/welcome/{other}" for other in new], [attempt] * len(new))  # type: ignore[attr-defined]
            answered.update(new)
        return store.add(f"{attempt}/here", 0) >= ranks - 1

    if not wait_until(all_here, timeout_seconds):
        raise absence_error(absent_ranks(store, f"{attempt}/here", range(1, ranks)), timeout_seconds)
    return attempt


class Meeting:
    """This attempt's part of the store. Making one waits until every rank has arrived."""

    def __init__(self) -> None:
        import torch.distributed as dist

        self.timeout_seconds = float(os.environ.get("YUNMO_MEET_TIMEOUT_SECONDS", 300))
        self.agreements = 0
        if world_size() == 1:
            self.store: Store = dist.HashStore()
            return
        try:
            store = next(dist.rendezvous("env://", timeout=timedelta(seconds=self.timeout_seconds)))[0]
        except (RuntimeError, ValueError) as error:
            raise RankMismatchError(
                f"Rank {rank()} could not meet the other ranks: {error}. Start the job with torchrun."
            ) from None
        self.store = dist.PrefixStore(join_attempt(store, rank(), world_size(), self.timeout_seconds), store)

    def agree(self, manifest: Mapping[str, Any]) -> None:
        import torch.distributed as dist

        self.agreements += 1
        store = dist.PrefixStore(f"agreement {self.agreements}", self.store)
        agree(store, rank(), world_size(), manifest, self.timeout_seconds)

    def from_rank_zero(self, key: str, text: str) -> str:
        """Rank 0's `text`, on every rank. Each `key` serves once."""
        if rank() == 0:
            self.store.set(key, text)
        return self.store.get(key).decode()

    def fail(self, show: Callable[[str], None], cause: str) -> None:
        """Once one rank fails, the others fail in its wake. Only the first shows its cause."""
        try:
            first = self.store.add("failures", 1) == 1
        except RuntimeError:  # the store has gone with rank 0 or its node, and nobody here has spoken
            if int(os.environ.get("LOCAL_RANK", 0)) == 0:
                show(f"Rank {rank()} stops, since it has lost rank 0. The cause is in the output of that node.")
            return
        if first:
            show(cause)
        # torchrun ends all ranks when one exits: not before the first has spoken, and the others have seen so.
        with suppress(RuntimeError):
            self.store.add("done", 1)
            wait_until(lambda: self.store.add("done", 0) >= world_size(), _PARTING_SECONDS)
