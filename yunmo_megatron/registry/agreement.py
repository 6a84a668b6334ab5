"""Ranks compare manifests through a key-value store.

A collective would not do: ranks that disagree may differ in backend or layout, and then hang in it.
"""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import RankMismatchError
from yunmo_megatron.registry.manifest import differences, digest

if TYPE_CHECKING:
    from torch.distributed import Store

_POLL_SECONDS = 0.02
_MOST_POLLS_A_SECOND = 4096
_PARTING_SECONDS = 5.0


def agree(store: Store, rank: int, world_size: int, manifest: Mapping[str, Any], timeout_seconds: float) -> None:
    """Return if all ranks hold the same manifest; else raise the same error on each.

    No one else may use the keys of `store`. A rank that could not even make a
    manifest sends `{"error": message}`, so that the others stop at once, with its reason.
    """
    own = digest(manifest)
    store.set(f"rank/{rank}", own)
    if store.add(f"votes/{own}", 1) == 1:
        store.set(f"manifest/{own}", json.dumps(manifest))
    # Every rank makes a few calls. Only one, and only if something is wrong, reads what each rank wrote.
    if store.add("arrived", 1) == world_size:
        store.set("verdict", "" if store.add(f"votes/{own}", 0) == world_size else _mismatch(store, world_size))

    def decided() -> bool:
        return store.check(["verdict"])

    if not wait_until(decided, timeout_seconds, world_size):
        if store.add("impatient", 1) == 1 and (absent := absent_ranks(store, "rank", range(world_size))):
            store.set("verdict", str(absence_error(absent, timeout_seconds)))
        if not wait_until(decided, _PARTING_SECONDS, world_size):
            raise RankMismatchError(f"The ranks did not agree within {timeout_seconds:g} s: one has stopped.")
    if verdict := store.get("verdict").decode():
        # Whoever hosts the store must not exit before the others have read it.
        store.add("read", 1)
        with suppress(RuntimeError):  # the host has gone, so all had read it
            wait_until(lambda: store.add("read", 0) >= store.add("arrived", 0), _PARTING_SECONDS, world_size)
        raise RankMismatchError(verdict)


def _mismatch(store: Store, world_size: int) -> str:
    digests = [value.decode() for value in store.multi_get([f"rank/{rank}" for rank in range(world_size)])]
    manifests = {key: json.loads(store.get(f"manifest/{key}")) for key in set(digests)}
    return describe_mismatch([manifests[key] for key in digests])


def absent_ranks(store: Store, folder: str, ranks: Iterable[int]) -> list[int]:
    """Those that have not set their key `folder/RANK`."""
    return [rank for rank in ranks if not store.check([f"{folder}/{rank}"])]


def absence_error(absent: Sequence[int], timeout_seconds: float) -> RankMismatchError:
    return RankMismatchError(
        f"{ranks_in_words(absent).capitalize()} did not start within {timeout_seconds:g} s. Look at the output there; "
        "if start-up is just slow, raise YUNMO_MEET_TIMEOUT_SECONDS."
    )


def describe_mismatch(manifests: Sequence[Mapping[str, Any]]) -> str:
    """Each group of ranks that departs from the largest group, and how."""
    digests = [digest(manifest) for manifest in manifests]
    groups = [[rank for rank, sent in enumerate(digests) if sent == key] for key, _ in Counter(digests).most_common()]
    if failed := [ranks for ranks in groups if "error" in manifests[ranks[0]]]:
        return "\n".join(
            f"{ranks_in_words(r).capitalize()} could not start: {manifests[r[0]]['error']}" for r in failed
        )
    lines = [
        f"  - {key}: {theirs} on {ranks_in_words(ranks)}, but {usual} on {ranks_in_words(groups[0])}"
        for ranks in groups[1:]
        for key, (usual, theirs) in differences(manifests[groups[0][0]], manifests[ranks[0]]).items()
    ]
    return "\n".join(["The ranks disagree:", *lines, "Start every node with the same command and packages."])


def wait_until(done: Callable[[], bool], seconds: float, waiting_ranks: int = 1) -> bool:
    """Poll until `done`, and return whether it came in time. The more ranks wait, the more seldom each asks."""
    deadline, pause = time.monotonic() + seconds, max(_POLL_SECONDS, waiting_ranks / _MOST_POLLS_A_SECOND)
    longest = max(1.0, pause)
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(longest, pause * 1.5)
    return True


def ranks_in_words(ranks: Sequence[int]) -> str:
    """As in "ranks 0, 2, 3", for a message. Past the first eight it gives only their number."""
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
