"""One job to a `--save` folder.

The lock is a lease: a file that its holder keeps touching. That needs no locking from the file system, which shared
ones often lack, and no agreement between clocks. A job that died on this host gives way at once, and one that died on
another after `LEASE_SECONDS`.
"""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from filelock import SoftFileLease, Timeout

from yunmo_megatron.errors import ConfigError, TrainingError

LOCK, HOLDER = ".yunmo_lock", ".yunmo_job"
LEASE_SECONDS = 30.0


class FolderLock:
    """A context manager, for one rank of a job. Entering it creates the folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._lease = SoftFileLease(
            folder / LOCK, lease_duration=LEASE_SECONDS, heartbeat_interval=LEASE_SECONDS / 30, thread_local=False
        )

    def __enter__(self) -> Self:
        if self.folder.exists() and not self.folder.is_dir():
            raise ConfigError(f"{self.folder} is a file. Checkpoints need a folder.")
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            first = self._last_touched()
            # Each touch shows that the holder is alive, so there is no need to wait any longer.
            self._lease.acquire(2 * LEASE_SECONDS, cancel_check=lambda: self._last_touched() not in (first, None))
            (self.folder / HOLDER).write_text(_this_job())
        except Timeout:
            raise ConfigError(
                f"{self.folder} is in use by {self._holder()}. Two jobs would delete each other's files. "
                "Stop that job, or give this one another --save."
            ) from None
        except OSError as error:
            raise ConfigError(f"Cannot write to --save {self.folder}: {error.strerror}.") from None
        return self

    def __exit__(self, *exception: object) -> None:
        if self._lease.is_lock_held_by_us:
            (self.folder / HOLDER).unlink(missing_ok=True)
        self._lease.release()

    def require_held(self) -> None:
        """Call it before each save: a job that stood still for long enough may have lost the folder to another."""
        if not self._lease.is_lock_held_by_us:
            raise TrainingError(
                f"This job no longer holds {self.folder / LOCK}, so it stops without saving. That file was removed, "
                f"or another job took the folder over while this one stood still for {LEASE_SECONDS:.0f} s."
            )

    def _last_touched(self) -> int | None:
        with suppress(FileNotFoundError):
            return (self.folder / LOCK).stat().st_mtime_ns
        return None

    def _holder(self) -> str:
        owner, name = self._lease.owner, "another job"
        with suppress(OSError):
            name = (self.folder / HOLDER).read_text()
        return f"{name} (process {owner.pid} on {owner.hostname})" if owner else name


def _this_job() -> str:
    names = [os.environ.get(key) for key in ("SLURM_JOB_NAME", "SLURM_JOB_ID", "TORCHELASTIC_RUN_ID")]
    name = " ".join(name for name in names if name and name != "none")
    return f"the job {f'{name} ' * bool(name)}that started at {time.strftime('%Y-%m-%d %H:%M:%S')}"
