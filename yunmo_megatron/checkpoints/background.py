"""A save in PyTorch's distributed format whose files a thread writes while training goes on.

Only the main thread communicates, and only once all files are written. So the save cannot cross the job's collectives.
"""

import io
import threading
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import CheckpointException, FileSystemWriter, SavePlanner, WriteItem
from torch.distributed.checkpoint.storage import WriteResult

from yunmo_megatron.checkpoints.staging import HostCopies


class BackgroundSave:
    """Making one copies this rank's share to the host. It stands in for the request that Megatron gets from NVRx.

    Args:
        state: This rank's share, of which no other rank has a part.
        threads: How many files the rank writes, each from a thread.
        device: Where the process group reduces.
    """

    def __init__(
        self, state: dict[str, Any], folder: Path, planner: SavePlanner, host: HostCopies, threads: int, device: str
    ) -> None:
        self.folder, self.planner, self.device = folder, planner, device
        self.finalize_fns: list[Callable[[], None]] = []
        self._writer = FileSystemWriter(folder, thread_count=threads, per_thread_copy_ahead=0)
        self._writer.set_up_storage_writer(False, rank=dist.get_rank(), use_collectives=False)  # names its own files
        planner.set_up_planner(state, is_coordinator=dist.get_rank() == 0)
        self._plan = self._writer.prepare_local_plan(planner.create_local_plan())
        host.clear()
        self._copies = {}
        for item in self._plan.items:
            data = planner.resolve_data(item)
            self._copies[item.index] = host.copy(data) if isinstance(data, torch.Tensor) else data
        torch.cuda.synchronize()
        planner.set_up_planner({}, is_coordinator=dist.get_rank() == 0)  # frees what was gathered for this save
        self._written: list[WriteResult] = []
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._write, name="yunmo-save", daemon=True)

    def add_finalize_fn(self, function: Callable[[], None]) -> None:
        self.finalize_fns.append(function)

    def start(self) -> None:
        self._thread.start()

    def resolve_data(self, item: WriteItem) -> torch.Tensor | io.BytesIO:
        """All that the writer asks of a planner."""
        return self._copies[item.index]

    def is_written(self, *, wait: bool) -> bool:
        """Whether all ranks have written their files. Raises `CheckpointException` on all, if one could not."""
        if wait:
            self._thread.join()
        state = torch.tensor([self._thread.is_alive(), self._error is not None], dtype=torch.int32, device=self.device)
        dist.all_reduce(state, dist.ReduceOp.MAX)
        writing, failed = state.tolist()
        if failed:
            self._thread.join()
            errors: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(errors, self._error)
            raise CheckpointException("write", {rank: (error, []) for rank, error in enumerate(errors) if error})  # type: ignore[misc]
        return not writing

    def finish(self) -> None:
        """Rank 0 writes the index of all ranks' files. Then Megatron's own last steps run."""
        shares: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object((self._plan, self._written), shares)
        if shares:
            _, metadata = self.planner.create_global_plan([plan for plan, _ in shares])
            FileSystemWriter(self.folder).finish(metadata, [written for _, written in shares])
        for function in self.finalize_fns:
            function()

    def _write(self) -> None:
        try:
            self._written = self._writer.write_data(self._plan, self).wait()  # type: ignore[arg-type]
            if len(self._written) != len(self._plan.items):  # PyTorch only prints the error of a further thread
                raise OSError("a file could not be written, as the rank's log shows")
        except Exception as error:
            self._error = error
