"""The Megatron callback that stops a run on a corrupt checkpoint, or on a gradient that is not finite."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch.distributed as dist
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config

from yunmo_megatron.checkpoints.files import check_sums, checksums
from yunmo_megatron.checkpoints.resume import Start
from yunmo_megatron.errors import TrainingError
from yunmo_megatron.training.firing import from_all_ranks


def shared_checksums(checkpoint: Path, names: Sequence[str]) -> dict[str, int]:
    """The checksums of all these files, on every rank. Each rank reads only a share of them."""
    share = checksums(checkpoint, names[dist.get_rank() :: dist.get_world_size()])
    return {name: value for part in from_all_ranks(share) for name, value in part.items()}


class StepGuard(Callback):
    def __init__(self, start: Start) -> None:
        self.start = start

    def on_setup_start(self, context: CallbackContext) -> None:
        checkpoint, manifest = self.start.checkpoint, self.start.manifest
        if checkpoint is not None and manifest is not None:
            check_sums(checkpoint, manifest, shared_checksums(checkpoint, sorted(manifest["files"])))

    def on_train_start(self, context: CallbackContext) -> None:
        """The gradient norm is global, and is taken before the update. So all ranks stop, with nothing changed."""
        measure = context.optimizer.get_grad_norm

        def finite_norm() -> Any:
            norm = measure()
            if norm is not None and not math.isfinite(norm):
                step = context.train_state.iteration + 1
                skipped = sorted({*get_run_config().train.iterations_to_skip, step})
                raise TrainingError(
                    f"The loss or the gradient is not finite at step {step}. The weights, the optimizer and the "
                    "checkpoints are untouched. Lower --lr, or resume with "
                    f"--iterations-to-skip {' '.join(map(str, skipped))} to pass over this batch."
                )
            return norm

        context.optimizer.get_grad_norm = finite_norm
