"""What the launcher tells its hooks, and what they call."""

from argparse import Namespace
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from yunmo_megatron.registry import Settings

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback


def _nothing(*_: object) -> None:
    pass


@dataclass
class Job:
    manifest: Callable[[], dict[str, Any]] = dict
    """Gives the manifest for a checkpoint that is being saved."""
    checkpoint: Path | None = None
    """The one that was checked, and that the run starts from."""
    callbacks: Callable[[], list["Callback"]] = field(default=list)
    on_flags: Callable[[Namespace], None] = _nothing
    """Gets what Megatron's parser gave, before Megatron validates it, and may change it."""
    on_batch: Callable[[object, object], None] = _nothing
    """Gets a data iterator, and the micro-batch that it has just given."""
    on_skip: list[Callable[[int], None]] = field(default_factory=list)
    """Each gets the number of a step whose batch has been passed over."""
    after_step: Callable[[int], None] = _nothing
    """Gets the number of a step, once the loop has logged and evaluated it."""
    before_save: list[Callable[[int], None]] = field(default_factory=list)
    """Each gets the step's number, and may stop the run before anything is written."""

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return settings.offered(cls)[-1]
