"""What the launcher tells its hooks."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from yunmo_megatron.registry import Settings

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback


@dataclass
class Job:
    manifest: Callable[[], dict[str, Any]] = dict
    """Gives the manifest for a checkpoint that is being saved."""
    checkpoint: Path | None = None
    """The one that was checked, and that the run starts from."""
    callbacks: Callable[[], list["Callback"]] = field(default=list)

    @classmethod
    def of(cls, settings: Settings) -> Self:
        return settings.offered(cls)[-1]
