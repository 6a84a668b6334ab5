"""The launcher's own options: what the command line gives beside the recipe and Megatron's flags."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, TextIO

from yunmo_megatron.registry import Handle
from yunmo_megatron.training.validation_sets import SetLoss

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback

AUDIT_INTERVAL = 100


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    metrics: Path | None = None
    log_dir: Path | None = None
    verbose: bool = False
    allowed_changes: Sequence[str] = ()
    audit_interval: int | None = AUDIT_INTERVAL
    """Steps between comparisons of the weights' copies; None switches the whole audit off."""
    stall_seconds: float | None = None
    callbacks: Callable[[Handle], list["Callback"]] = field(default=lambda handle: [])
    """More Megatron callbacks, made once the patches are in force."""
    finish: Callable[[Handle], str] | None = None
    """Runs after training, and gives a last line to show."""
    show_validation: Callable[[Sequence[SetLoss], TextIO], None] | None = None
    """Writes the validation losses to standard output, in place of a line for each."""
    notes_to_stderr: bool = False
