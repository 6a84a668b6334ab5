"""Which of a folder's checkpoints may go, and removing them so that a kill leaves no half of one."""

import secrets
import shutil
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

_TRASH = ".yunmo_removed_"


def spare_steps(steps: Sequence[int], keep: int, good_before: int, every: int | None = None) -> list[int]:
    """Those of the complete checkpoints' `steps`, in ascending order, that are no longer needed.

    Args:
        keep: How many of the newest stay.
        good_before: The newest checkpoint before this step is the last that is known to be good. It stays, with all
            later ones; and while there is none, all do.
        every: Multiples of it stay.
    """
    last_good = max((step for step in steps if step < good_before), default=0)
    return [step for step in steps[:-keep] if step < last_good and not (every and step % every == 0)]


def remove(folder: Path, checkpoints: Iterable[Path]) -> None:
    """They are gone from `folder` on return. A thread deletes the files, with any that a killed job left."""
    for checkpoint in checkpoints:
        if not checkpoint.is_symlink():
            checkpoint.rename(folder / f"{_TRASH}{secrets.token_hex(4)}")
    for trash in folder.glob(f"{_TRASH}*"):
        threading.Thread(target=shutil.rmtree, args=(trash, True), name="yunmo-prune").start()
