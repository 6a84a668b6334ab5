"""A trial: one recorded run of a set-up, of which each rank is a process of its own."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from yunmo_megatron.errors import YunmoError
from yunmo_megatron.registry import Handle
from yunmo_megatron.training import launch
from yunmo_megatron.verification.documents import provide_documents
from yunmo_megatron.verification.recordings import Recording
from yunmo_megatron.verification.rounding import Noise, Rounding
from yunmo_megatron.verification.setups import Setup

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback


@dataclass(frozen=True)
class Trial:
    name: str
    setup: Setup
    follows: Recording | None = None
    """For a reference: the job's recording."""
    perturbation: tuple[Rounding, int] | None = None
    """The size of the noise to add, and its seed."""
    allowed_changes: Sequence[str] = ()
    stall_seconds: float | None = None


class TrialFailed(Exception):
    """A trial ended without a recording. The message is what its ranks said."""

    def __init__(self, message: str, *, refused: bool) -> None:
        super().__init__(message)
        self.refused = refused
        """Whether its settings were at fault, and not its code."""


def run_rank(trial: Trial, logs: Path, recording: Path) -> int:
    """Train as `yunmo train` or `yunmo run` would, and return the exit status."""

    def callbacks(handle: Handle) -> list["Callback"]:
        from yunmo_megatron.verification.recorder import Recorder

        noise = Noise(*trial.perturbation) if trial.perturbation else None
        return [Recorder(handle, trial.setup.run, recording, trial.follows, noise)]

    # The audit would stop the run at copies that differ. The comparison finds those too, and says more.
    options = launch.LaunchOptions(
        log_dir=logs,
        callbacks=callbacks,
        audit_interval=None,
        allowed_changes=trial.allowed_changes,
        stall_seconds=trial.stall_seconds,
    )
    try:
        provide_documents(trial.setup)
        if script := trial.setup.script:
            launch.run_script(trial.setup.plan(), options, script.path, script.arguments)
        else:
            launch.train(trial.setup.plan(), options)
    except launch.RunFailed as failure:
        return failure.exit_status
    except YunmoError as error:
        print(f"error: {error}", file=sys.stderr)
        return error.exit_status
    return 0
