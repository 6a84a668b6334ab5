"""The launcher's own options: what the command line gives beside the recipe and Megatron's flags."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, TextIO

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry import Handle
from yunmo_megatron.training.validation_sets import SetLoss

if TYPE_CHECKING:
    from megatron.training.callbacks import Callback

AUDIT_INTERVAL = 100
_UNABLE_TO_SKIP = "sequence-packing-scheduler", "dynamic-context-parallel", "use-varlen-dataset", "optimizer-cuda-graph"
_UNABLE_TO_RELOAD = "no-save-optim", "no-save-rng", "use-torch-fsdp2", "use-megatron-fsdp"


@dataclass(frozen=True, kw_only=True)
class BadStepPolicy:
    action: Literal["stop", "skip", "rollback"] | None = None
    """With None, a step that is not finite stops the run, and a spike is only reported."""
    most_in_a_row: int = 5
    """The run stops at this many bad steps with no update between them."""
    spike_sigmas: float = 6.0
    rollback_steps: int = 0
    """How many batches before a bad step a rollback passes over too."""


@dataclass(frozen=True, kw_only=True)
class LaunchOptions:
    metrics: Path | None = None
    log_dir: Path | None = None
    verbose: bool = False
    allowed_changes: Sequence[str] = ()
    audit_interval: int | None = AUDIT_INTERVAL
    """Steps between comparisons of the weights' copies; None switches the whole audit off."""
    stall_seconds: float | None = None
    bad_steps: BadStepPolicy = BadStepPolicy()
    keep_checkpoints: int | None = None
    callbacks: Callable[[Handle], list["Callback"]] = field(default=lambda handle: [])
    """More Megatron callbacks, made once the patches are in force."""
    finish: Callable[[Handle], str] | None = None
    """Runs after training, and gives a last line to show."""
    show_validation: Callable[[Sequence[SetLoss], TextIO], None] | None = None
    """Writes the validation losses to standard output, in place of a line for each."""
    notes_to_stderr: bool = False

    def check(self, flags: Mapping[str, Any]) -> None:
        """Refuse what cannot work with these flags of Megatron's."""
        action = self.bad_steps.action
        for option, given in (
            ("--on-bad-step rollback", action == "rollback"),
            ("--keep-checkpoints", self.keep_checkpoints),
        ):
            if given and "://" in flags.get("save", "://"):
                raise ConfigError(f"{option} needs --save, with a folder. Add that, or drop the option.")
        if action in ("skip", "rollback") and (flag := next(filter(flags.get, _UNABLE_TO_SKIP), None)):
            raise ConfigError(f"Megatron cannot pass over a step under --{flag}. Drop it, or use --on-bad-step stop.")
        if action == "rollback" and (flag := next(filter(flags.get, _UNABLE_TO_RELOAD), None)):
            raise ConfigError(f"A running job cannot go back under --{flag}. Drop it, or use --on-bad-step skip.")
        if action == "rollback" and flags.get("save-retain-interval") and not self.keep_checkpoints:
            raise ConfigError(
                "Under --save-retain-interval, Megatron removes a checkpoint before the next is known to be good, so a "
                "rollback could not return to it. Add --keep-checkpoints 1, which spares both."
            )
