"""Save whole checkpoints, with a manifest of the checksums that each rank took as it wrote."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.checkpoints.summing import SummingWriter
from yunmo_megatron.config.files import replace_text
from yunmo_megatron.errors import TrainingError
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job

if TYPE_CHECKING:
    from torch.distributed.checkpoint.filesystem import FileSystem

    from yunmo_megatron.checkpoints.background import BackgroundSave

patch = Patch("launcher-saving", order=1000)
_CHECKPOINTING = "megatron.training.checkpointing"
_SAVE, _SUMS = f"{_CHECKPOINTING}:save_checkpoint", "sum_while_writing"


@dataclass
class _Save:
    """The one under way."""

    folder: Path | None = None
    manifest: dict[str, Any] = field(default_factory=dict)
    """As it was when the save began, which may be some steps ago."""
    written: dict[str, checkpoints.FileEntry] = field(default_factory=dict)
    """This rank's files; in the end, on rank 0, those of all."""


@patch.rewrite(
    _SAVE,
    "return_base_dir = ckpt_type != CheckpointType.LEGACY",
    before="if ckpt_type != CheckpointType.LOCAL and not skip_weight_ckpt:\n"
    "    begin_save(get_checkpoint_name(save_dir, iteration, release=release, return_base_dir=True))",
)
def begin_save(settings: Settings, checkpoint: str) -> None:
    import torch.distributed as dist
    from megatron.training.async_utils import maybe_finalize_async_save

    maybe_finalize_async_save(blocking=True)
    save = settings.store(_Save)
    save.folder, save.manifest, save.written = Path(checkpoint), Job.of(settings).manifest_now(), {}
    if dist.get_rank() == 0 and "://" not in checkpoint:
        checkpoints.begin_checkpoint(save.folder)
    dist.barrier()


@contextmanager
def _summed(save: _Save, path: Path, opened: AbstractContextManager[IO[bytes]]) -> Iterator[Any]:
    with opened as file:
        writer = SummingWriter(file)
        try:
            yield writer
        except RuntimeError as error:  # `torch.save` hides the system's error behind one about a position
            raise (writer.error or error) from None
    if save.folder and path.is_relative_to(save.folder):  # PyTorch renames its index once that is written
        save.written[str(path.relative_to(save.folder)).removesuffix(".tmp")] = writer.entry


@patch.wrap("torch.distributed.checkpoint.filesystem:FileSystem.create_stream", name=_SUMS)
def sum_a_distributed_file(
    original: Callable[..., Any], settings: Settings, self: FileSystem, path: str | os.PathLike[str], mode: str
) -> Any:
    opened = original(self, path, mode)
    return _summed(settings.store(_Save), Path(path), opened) if mode == "wb" else opened


def _save_summed(settings: Settings, state: object, path: str) -> None:
    import torch

    with _summed(settings.store(_Save), Path(path), open(path, "wb")) as file:
        torch.save(state, file)
        os.fsync(file.fileno())


@patch.rewrite(
    _SAVE,
    "torch.save(state_dict, checkpoint_name)",
    becomes="sum_a_ranks_file(state_dict, checkpoint_name)",
    name=_SUMS,
)
def sum_a_ranks_file(settings: Settings, state: object, path: str) -> None:
    _save_summed(settings, state, path)


@patch.rewrite(
    "megatron.core.optimizer.distrib_optimizer:DistributedOptimizer.save_parameter_state",
    "torch.save(state_dict, filename)",
    becomes="sum_an_optimizers_file(state_dict, filename)",
    name=_SUMS,
)
def sum_an_optimizers_file(settings: Settings, state: object, path: str) -> None:
    _save_summed(settings, state, path)


@patch.rewrite(_SAVE, "start_misc = time()", before="send_the_sums_to_rank_zero(async_save_request)", name=_SUMS)
def send_the_sums_to_rank_zero(settings: Settings, pending: BackgroundSave | None) -> None:
    import torch.distributed as dist

    def send() -> None:
        save = settings.store(_Save)
        shares: list[Any] | None = [None] * dist.get_world_size() if dist.get_rank() == 0 else None
        dist.gather_object(save.written, shares)
        save.written = {name: entry for share in shares or () for name, entry in share.items()}

    return send() if pending is None else pending.add_finalize_fn(send)


@contextmanager
def explaining_a_failure(step: int) -> Iterator[None]:
    import torch.distributed as dist
    from torch.distributed.checkpoint.api import CheckpointException

    from yunmo_megatron.gathering import from_all_ranks

    try:
        yield
    except (OSError, CheckpointException) as error:
        if isinstance(error, CheckpointException):  # which all ranks get
            rank, (cause, _) = min(error.failures.items())
            host = from_all_ranks(socket.gethostname())[rank]
        else:
            rank, cause, host = dist.get_rank(), error, socket.gethostname()
        raise TrainingError(
            f"Saving step {step} failed for rank {rank} on {host}: {cause}. If the disk is full, free some space. "
            "The previous checkpoint is still in use; the same command continues from it."
        ) from error


@patch.wrap(_SAVE)
def explain_a_failed_save(
    original: Callable[..., Any], settings: Settings, iteration: int, *args: object, **kwargs: object
) -> Any:
    with explaining_a_failure(iteration):
        return original(iteration, *args, **kwargs)


@patch.wrap(f"{_CHECKPOINTING}:_should_delete_previous_checkpoint")
def leave_pruning_to_the_launcher(
    original: Callable[..., bool], settings: Settings, *args: object, **kwargs: object
) -> bool:
    return not Job.of(settings).prunes and original(*args, **kwargs)


@patch.before(f"{_CHECKPOINTING}:_async_delete_checkpoint_impl", "save_path", "iteration_to_delete")
def let_no_half_pass_for_a_checkpoint(arguments: dict[str, Any], settings: Settings) -> None:
    """A kill may cut the deletion short."""
    checkpoint = checkpoints.checkpoint_path(Path(arguments["save_path"]), arguments["iteration_to_delete"])
    if checkpoint.is_dir():
        checkpoints.mark_unfinished(checkpoint)


# Stock overwrites both trackers in place, so a kill or a full disk can leave them empty.
@patch.rewrite(
    _SAVE,
    "shutil.copy(train_state_local_filename, train_state_global_filename)",
    becomes="write_manifest_and_state(checkpoint_name, train_state_local_filename, train_state_global_filename)",
)
def write_manifest_and_state(settings: Settings, checkpoint: str, state: str, state_tracker: str) -> None:
    save, folder = settings.store(_Save), Path(checkpoint)
    manifest = save.manifest
    Job.of(settings).require_folder()
    source, copy = (manifest.get("tokenizer") or {}).get("files"), folder.parent / "tokenizer"
    if source and Path(source).is_dir() and not copy.exists():
        shutil.copytree(source, f"{copy}.tmp", dirs_exist_ok=True)
        os.replace(f"{copy}.tmp", copy)
    checkpoints.write_manifest(folder, manifest, save.written)
    checkpoints.copy_atomically(Path(state), Path(state_tracker))


@patch.rewrite(
    _SAVE,
    "with maybe_msc.open(tracker_filename, 'w') as f:\n    f.write('release' if release else str(iteration))",
    becomes="move_tracker(tracker_filename, 'release' if release else str(iteration))",
)
def move_tracker(settings: Settings, tracker: str, step: str) -> None:
    if "://" not in tracker:
        replace_text(Path(tracker), step)
        return
    from megatron.core.msc_utils import maybe_msc

    with maybe_msc.open(tracker, "w") as file:  # an object store replaces an object whole
        file.write(step)
