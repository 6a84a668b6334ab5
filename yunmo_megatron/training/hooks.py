"""What the launcher itself adds to Megatron, declared as a patch so that it is checked like any other."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from yunmo_megatron.config.files import replace_text
from yunmo_megatron.errors import TrainingError
from yunmo_megatron.registry import Patch, Settings
from yunmo_megatron.training import checkpoints

patch = Patch("launcher", "Whole checkpoints with a manifest, and the step monitor", order=1000)
_CHECKPOINTING = "megatron.training.checkpointing"


@patch.before("megatron.training.training:pretrain", "callbacks")
def add_the_monitor(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.training.callbacks import normalize_callbacks

    arguments["callbacks"] = manager = normalize_callbacks(arguments["callbacks"])
    manager.add(settings.state["callbacks"]())


@patch.wrap("megatron.core.dist_checkpointing.serialization:save")
def checksum_on_all_ranks(
    original: Callable[..., Any],
    settings: Settings,
    sharded_state_dict: Any,
    checkpoint_dir: str,
    *args: Any,
    **kwargs: Any,
) -> Any:
    import torch.distributed as dist

    folder, settings.state["checksums"] = Path(checkpoint_dir), {}
    if dist.get_rank() == 0:
        (folder / checkpoints.SAVING).touch()
        for name in (checkpoints.MANIFEST, *checkpoints.data_files(folder)):  # what an unfinished save left
            (folder / name).unlink(missing_ok=True)
    dist.barrier()
    pending = original(sharded_state_dict, checkpoint_dir, *args, **kwargs)
    if pending is None:
        names = [name for name in checkpoints.data_files(folder) if name.endswith(".distcp")]
        parts: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(parts, checkpoints.checksums(folder, names[dist.get_rank() :: len(parts)]))
        settings.state["checksums"] = {name: value for part in parts for name, value in part.items()}
    return pending


@patch.wrap(f"{_CHECKPOINTING}:save_checkpoint")
def explain_a_failed_save(
    original: Callable[..., Any], settings: Settings, iteration: int, *args: Any, **kwargs: Any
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
    becomes="complete(checkpoint_name, train_state_local_filename, train_state_global_filename)",
)
def complete(settings: Settings, checkpoint: str, state: str, state_tracker: str) -> None:
    manifest, folder = settings.state["manifest"](), Path(checkpoint)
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


@patch.wrap(f"{_CHECKPOINTING}:_resolve_load_iteration")
def load_the_checkpoint_that_was_checked(
    original: Callable[..., Any], settings: Settings, load_dir: Any, **kwargs: Any
) -> Any:
    """Stock prefers its second tracker, which a cut-off save, or a roll-back by hand, leaves ahead."""
    checked = settings.state.get("checkpoint")
    if checked is None or load_dir is None or Path(load_dir) != checked.parent:
        return original(load_dir, **kwargs)
    return checkpoints.step_of(checked), checked.name == "release", str(checked.parent / checkpoints.TRACKER)


# A checkpoint holds each parameter group's rates. Stock finds a group by them, so another --lr crashes; and it
# takes the betas from there, whatever the flags say. `check_resume` has compared them, so this run's are to hold.
_RATES = ("max_lr", "min_lr", "start_wd", "end_wd", "betas", "eps", "momentum")


@patch.rewrite(
    f"{_CHECKPOINTING}:load_checkpoint",
    "optimizer.load_state_dict(state_dict['optimizer'])",
    becomes="load_with_this_runs_rates(optimizer, state_dict['optimizer'], cfg.scheduler)",
)
def load_with_this_runs_rates(settings: Settings, optimizer: Any, state: Any, schedule: Any) -> None:
    saved = list(_param_groups(state))
    if schedule.override_opt_param_scheduler and len(saved) == len(optimizer.param_groups):
        settings.state["rates"] = [{key: own[key] for key in _RATES if key in own} for own in optimizer.param_groups]
        for group, rates in zip(saved, settings.state["rates"], strict=True):
            group.update(rates)
    optimizer.load_state_dict(state)


@patch.wrap(f"{_CHECKPOINTING}:load_checkpoint")
def keep_each_groups_own_rate(
    original: Callable[..., Any],
    settings: Settings,
    ddp_model: Any,
    optimizer: Any,
    opt_param_scheduler: Any,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Overriding the schedule, stock gives every group --lr, also those with a rate of their own."""
    result = original(ddp_model, optimizer, opt_param_scheduler, *args, **kwargs)
    if rates := settings.state.pop("rates", None):
        for group, own in zip(optimizer.param_groups, rates, strict=True):
            group.update(own)
        opt_param_scheduler.step(0)
    return result


def _param_groups(state: Any) -> Iterator[dict[str, Any]]:
    """Of an optimizer's state, or a chain's, in the order of its `param_groups`."""
    if isinstance(state, dict) and "param_groups" in state:
        yield from state["param_groups"]
    elif isinstance(state, dict) and "optimizer" in state:
        yield from _param_groups(state["optimizer"])
    elif isinstance(state, dict | list):
        for inner in state if isinstance(state, list) else (state[key] for key in sorted(state)):
            yield from _param_groups(inner)


# Stock lets only rank 0 build a dataset's indices, and so needs a cache that all nodes share.
_BUILD_INDICES = "megatron.core.datasets.gpt_dataset:GPTDataset._build_document_sample_shuffle_indices"
patch.rewrite(
    _BUILD_INDICES, "not torch.distributed.is_initialized() or torch.distributed.get_rank() == 0", becomes="True"
)


@patch.wrap(_BUILD_INDICES)
def build_indices_one_rank_at_a_time(original: Callable[..., Any], settings: Settings, self: Any) -> Any:
    from filelock import FileLock

    if not self.config.path_to_cache:
        return original(self)
    cache = Path(self.config.path_to_cache)
    cache.mkdir(parents=True, exist_ok=True)
    unfinished = cache / f"{self.unique_description_hash}.unfinished"
    with FileLock(cache / ".lock"):
        if unfinished.exists():  # a rank was killed while it wrote them
            for path in cache.glob(f"{self.unique_description_hash}-*"):
                path.unlink()
        if not any(cache.glob(f"{self.unique_description_hash}-*")):
            unfinished.touch()
        indices = original(self)
        unfinished.unlink(missing_ok=True)
    return indices
