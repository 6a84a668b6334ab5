"""What the launcher tells its hooks, and what they call."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from yunmo_megatron.registry import Settings
from yunmo_megatron.training.validation_sets import SetLoss, SplitName

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback
    from torch import Tensor

    from yunmo_megatron.training.bad_steps import BadSteps
    from yunmo_megatron.training.progress import Progress


def _nothing(*_: object) -> None:
    pass


@dataclass
class Job:
    manifest: Callable[[], dict[str, Any]] = dict
    """Gives what all of the run's checkpoints record."""
    checkpoint: Path | None = None
    """The one that was checked, and that the run starts from or goes back to."""
    prunes: bool = False
    """Whether the launcher removes old checkpoints, in Megatron's place."""
    require_folder: Callable[[], None] = _nothing
    """Raises unless the job still holds the lock of `--save`."""
    callbacks: Callable[[], list["Callback"]] = field(default=list)
    on_flags: Callable[[Namespace], None] = _nothing
    """Gets what Megatron's parser gave, before Megatron validates it, and may change it."""
    on_batch: Callable[[object, object], None] = _nothing
    """Gets a data iterator, and the micro-batch that it has just given."""
    on_skip: list[Callable[[int], None]] = field(default_factory=list)
    """Each gets the number of a step whose batch has been passed over."""
    after_step: list[Callable[[int], None]] = field(default_factory=list)
    """Each gets the number of a step, once the loop has logged and evaluated it."""
    before_save: list[Callable[[int], None]] = field(default_factory=list)
    """Each gets the step's number, and may stop the run before anything is written."""
    on_rollback: list[Callable[[int, dict[str, Any]], None]] = field(default_factory=list)
    """Each gets the step and the manifest of a checkpoint that the running job has loaded."""
    progress: "Progress | None" = None
    bad_steps: "BadSteps | None" = None
    say: Callable[[str], None] = _nothing
    """Shows a line in the terminal."""
    on_evaluated: Callable[[SplitName, Sequence[SetLoss]], None] = _nothing
    on_routed: Callable[[int, "Tensor"], None] = _nothing
    """Gets a layer's number, and the experts that its router chose for a training micro-batch."""
    on_stop: Callable[[str, str | None], None] = _nothing
    """Gets why the loop is about to end; and a remedy, if the user did not ask for that."""

    def manifest_now(self) -> dict[str, Any]:
        """That of a checkpoint of the present step."""
        parts = (part.manifest_entries() for part in (self.progress, self.bad_steps) if part)
        return self.manifest() | {key: value for part in parts for key, value in part.items()}

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return settings.offered(cls)[-1]
