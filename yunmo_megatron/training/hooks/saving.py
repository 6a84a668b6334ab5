"""Save whole checkpoints, with a manifest and checksums."""

import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from yunmo_megatron.checkpoints import files as checkpoints
from yunmo_megatron.config.files import replace_text
from yunmo_megatron.errors import TrainingError
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training.hooks.job import Job

patch = Patch("launcher-saving", order=1000)
_CHECKPOINTING = "megatron.training.checkpointing"


@patch.wrap("megatron.core.dist_checkpointing.serialization:save")
def checksum_on_all_ranks(
    original: Callable[..., Any],
    settings: Settings,
    sharded_state_dict: dict[str, Any],
    checkpoint_dir: str,
    *args: object,
    **kwargs: object,
) -> Any:
    import torch.distributed as dist

    from yunmo_megatron.training.guard import shared_checksums

    folder, settings.state["checksums"] = Path(checkpoint_dir), {}
    if dist.get_rank() == 0:
        (folder / checkpoints.SAVING).touch()
        for name in (checkpoints.MANIFEST, *checkpoints.data_files(folder)):  # what an unfinished save left
            (folder / name).unlink(missing_ok=True)
    dist.barrier()
    pending = original(sharded_state_dict, checkpoint_dir, *args, **kwargs)
    if pending is None:
        names = [name for name in checkpoints.data_files(folder) if name.endswith(".distcp")]
        settings.state["checksums"] = shared_checksums(folder, names)
    return pending


@patch.wrap(f"{_CHECKPOINTING}:save_checkpoint")
def explain_a_failed_save(
    original: Callable[..., Any], settings: Settings, iteration: int, *args: object, **kwargs: object
) -> Any:
    from torch.distributed.checkpoint.api import CheckpointException

    try:
        return original(iteration, *args, **kwargs)
    except (OSError, CheckpointException) as error:
        causes = (
            [failure for failure, _ in error.failures.values()] if isinstance(error, CheckpointException) else [error]
        )
        raise TrainingError(
            f"Saving step {iteration} failed: {causes[0]}. If the disk is full, free some space. "
            "The previous checkpoint is still in use; the same command continues from it."
        ) from error


# Stock overwrites both trackers in place, so a kill or a full disk can leave them empty.
@patch.rewrite(
    f"{_CHECKPOINTING}:save_checkpoint",
    "shutil.copy(train_state_local_filename, train_state_global_filename)",
    becomes="write_manifest_and_state(checkpoint_name, train_state_local_filename, train_state_global_filename)",
)
def write_manifest_and_state(settings: Settings, checkpoint: str, state: str, state_tracker: str) -> None:
    manifest, folder = Job.of(settings).manifest(), Path(checkpoint)
    if progress := Job.of(settings).progress:
        manifest = manifest | progress.manifest_entries(checkpoints.step_of(folder))
    source, copy = (manifest.get("tokenizer") or {}).get("files"), folder.parent / "tokenizer"
    if source and Path(source).is_dir() and not copy.exists():
        shutil.copytree(source, f"{copy}.tmp", dirs_exist_ok=True)
        os.replace(f"{copy}.tmp", copy)
    checkpoints.write_manifest(folder, manifest, settings.state.pop("checksums", None))
    shutil.copy(state, f"{state_tracker}.tmp")
    os.replace(f"{state_tracker}.tmp", state_tracker)


@patch.rewrite(
    f"{_CHECKPOINTING}:save_checkpoint",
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
