"""The Megatron callback that looks after a run's checkpoints: which is the last good one, and which may go."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config

from yunmo_megatron.checkpoints import files, pruning
from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.gathering import from_rank_zero
from yunmo_megatron.training.guard import check_checkpoint


class SavedCheckpoints(Callback):
    """A checkpoint is known to be good once a sound step has followed it. Only rank 0 looks at the folder.

    Args:
        keep: `--keep-checkpoints`.
        margin: How many steps before a bad one a rollback has to reach.
        device: Where the process group reduces.
    """

    def __init__(self, keep: int | None, margin: int, device: str) -> None:
        self.keep, self.margin, self.device = keep, margin, device
        self.start = Start()
        self.folder: Path | None = None
        self.require_folder: Callable[[], None] = lambda: None
        """Raises unless this job still holds the folder's lock."""
        self.sound_step = 0
        self.unproven: int | None = None
        """A checkpoint that, once it is known to be good, lets an older one go."""
        self.first_step, self.inherited = 0, set[int]()
        """The step at which this job began, and the checkpoints that it found and has not written anew."""

    def on_setup_start(self, context: CallbackContext) -> None:
        if self.start.checkpoint is not None and self.start.manifest is not None:
            check_checkpoint(self.start.checkpoint, self.start.manifest, self.device)

    def on_train_start(self, context: CallbackContext) -> None:
        self.first_step = context.train_state.iteration
        if self.folder and dist.get_rank() == 0:
            self.inherited = set(map(files.step_of, files.complete_checkpoints(self.folder)))

    def on_sound_step(self, step: int) -> None:
        self.sound_step = step
        if self.unproven is not None and self.unproven < step - self.margin:
            self._prune(step - self.margin)

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        step = context.durable_iteration
        self.inherited.discard(step)
        ended = step >= get_run_config().train.train_iters and self.sound_step == step
        self._prune(step + 1 if ended else self.sound_step - self.margin)

    def go_back(self, before: int, suspect: int | None) -> int | None:
        """Check the last good checkpoint before a step, make it the folder's latest, and remove those after it.

        Every rank must call it.

        Args:
            suspect: A checkpoint to pass by, if there is an older one.

        Returns:
            Its step, which is the oldest there is if none is early enough; None if there is no checkpoint.
        """
        assert self.folder
        steps = from_rank_zero(lambda: [step for step in self._steps() if self._can_return_to(step)])
        if not steps:
            return None
        chosen = max((step for step in steps if step < before and step != suspect), default=steps[0])
        path = files.checkpoint_path(self.folder, chosen)
        manifest = files.read_manifest(path, check_files=False)
        assert manifest
        check_checkpoint(path, manifest, self.device)  # before any later one is removed
        from_rank_zero(lambda: self._forget_after(path))
        self.sound_step, self.unproven = 0, None
        return chosen

    def _forget_after(self, checkpoint: Path) -> None:
        folder, later = checkpoint.parent, [step for step in self._steps() if step > files.step_of(checkpoint)]
        self.require_folder()
        if later:
            files.make_latest(checkpoint)
            pruning.remove(folder, [files.checkpoint_path(folder, step) for step in later])

    def _steps(self) -> list[int]:
        """Of the complete checkpoints of this run's own history.

        After a `--ckpt-step` or an edit of the tracker, those that lay ahead of the job's start are of another.
        """
        assert self.folder
        steps = map(files.step_of, files.complete_checkpoints(self.folder))
        return [step for step in steps if step <= self.first_step or step not in self.inherited]

    def _can_return_to(self, step: int) -> bool:
        """Whether loading all of it gives a state of this run, and not of one that had other settings."""
        assert self.folder
        path, loading = files.checkpoint_path(self.folder, step), get_run_config().checkpoint
        start = self.start.checkpoint
        if start is None or step not in self.inherited:
            return True
        if not (loading.load_optim and loading.load_rng) or loading.override_ckpt_iteration is not None:
            return False
        manifest = files.read_manifest(path, check_files=False)
        return path.name == start.name or settings_of(manifest) == settings_of(self.start.manifest)

    def _prune(self, good_before: int) -> None:
        if not (self.keep and self.folder) or dist.get_rank() != 0:
            return
        steps, every = self._steps(), get_run_config().checkpoint.save_retain_interval
        spare = pruning.spare_steps(steps, self.keep, good_before, every)
        more_later = spare != pruning.spare_steps(steps, self.keep, max(steps, default=0) + 1, every)
        self.unproven = min(step for step in steps if step >= good_before) if more_later else None
        cut_short = [path for path in files.unfinished_checkpoints(self.folder) if files.step_of(path) < steps[-1]]
        self.require_folder()
        pruning.remove(self.folder, [*(files.checkpoint_path(self.folder, step) for step in spare), *cut_short])


def settings_of(manifest: Mapping[str, Any] | None) -> dict[str, object]:
    """The parts of a manifest that the command decides."""
    return {section: (manifest or {}).get(section) for section in ("megatron", "patches", "datasets")}
