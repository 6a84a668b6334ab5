"""Ranks compare manifests through a key-value store.

A collective would not do: ranks that disagree may differ in backend or layout, and then hang in it.
"""

from __future__ import annotations

import json
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import RankMismatchError
from yunmo_megatron.registry.manifest import differences, digest

if TYPE_CHECKING:
    from torch.distributed import Store

_POLL_SECONDS = 0.02
_PARTING_SECONDS = 5.0


def agree(store: Store, rank: int, world_size: int, manifest: Mapping[str, Any], timeout_seconds: float) -> None:
    """Return if all ranks hold the same manifest; else raise the same error on each.

    No one else may use the keys of `store`. A rank that could not even make a
    manifest sends `{"error": message}`, so that the others stop at once, with its reason.
    """
    store.set(f"manifest/{digest(manifest)}", json.dumps(manifest))
    store.set(f"rank/{rank}", digest(manifest))
    keys = [f"rank/{other}" for other in range(world_size)]
    if not wait_until(lambda: store.check(keys), timeout_seconds):
        raise absence_error([other for other, key in enumerate(keys) if not store.check([key])], timeout_seconds)
    digests = [value.decode() for value in store.multi_get(keys)]
    if len(set(digests)) == 1:
        return
    manifests = {key: json.loads(store.get(f"manifest/{key}")) for key in set(digests)}
    # Whoever hosts the store must not exit before the others have read it.
    store.add("read", 1)
    with suppress(RuntimeError):  # the host has gone, so all had read it
        wait_until(lambda: store.add("read", 0) >= world_size, _PARTING_SECONDS)
    raise RankMismatchError(describe_mismatch([manifests[key] for key in digests]))


def absence_error(absent: Sequence[int], timeout_seconds: float) -> RankMismatchError:
    return RankMismatchError(
        f"{_ranks(absent).capitalize()} did not start within {timeout_seconds:g} s. Look at the output there; "
        "if start-up is just slow, raise YUNMO_MEET_TIMEOUT_SECONDS."
    )


def describe_mismatch(manifests: Sequence[Mapping[str, Any]]) -> str:
    """Each group of ranks that departs from the largest group, and how."""
    digests = [digest(manifest) for manifest in manifests]
    groups = [[rank for rank, sent in enumerate(digests) if sent == key] for key, _ in Counter(digests).most_common()]
    if failed := [ranks for ranks in groups if "error" in manifests[ranks[0]]]:
        return "\n".join(f"{_ranks(r).capitalize()} could not start: {manifests[r[0]]['error']}" for r in failed)
    lines = [
        f"  - {key}: {theirs} on {_ranks(ranks)}, but {usual} on {_ranks(groups[0])}"
        for ranks in groups[1:]
        for key, (usual, theirs) in differences(manifests[groups[0][0]], manifests[ranks[0]]).items()
    ]
    return "\n".join(["The ranks disagree:", *lines, "Start every node with the same command and packages."])


def wait_until(done: Callable[[], bool], seconds: float) -> bool:
    deadline, pause = time.monotonic() + seconds, _POLL_SECONDS
    while not done():
        if time.monotonic() > deadline:
            return False
        time.sleep(pause)
        pause = min(1.0, pause * 1.5)
    return True


def _ranks(ranks: Sequence[int]) -> str:
    shown = ", ".join(map(str, ranks[:8])) + (f" and {len(ranks) - 8} more" if len(ranks) > 8 else "")
    return f"rank {shown}" if len(ranks) == 1 else f"ranks {shown}"
