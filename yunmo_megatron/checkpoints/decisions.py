"""What was decided about each bad step of a run, kept in its `--save` folder so that a restart repeats it."""

import json
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Literal, get_args

from yunmo_megatron.config.files import replace_text
from yunmo_megatron.errors import ConfigError

DECISIONS, DECISIONS_FORMAT = "yunmo_bad_steps.json", "yunmo-bad-steps-v1"
Cause = Literal["non_finite", "loss_spike", "grad_norm_spike"]
Action = Literal["report", "stop", "skip", "rollback"]


@dataclass(kw_only=True)
class BadStep:
    step: int
    cause: Cause
    action: Action
    first_step: int
    """A skip or a rollback passes over the batches from this step to `step`."""
    checkpoint: int | None = None
    """The step that a rollback returned to."""
    loss: float | None = None
    grad_norm: float | None = None
    """None, like the loss, if it was not finite or not measured."""
    ranks: list[int] = field(default_factory=list)
    """The first few ranks whose own loss was not finite."""
    command: str | None = None
    """With a stop, a digest of the run's settings. The same command stops again, and any other tries the step."""

    @property
    def passed_over(self) -> range:
        return range(self.first_step, self.step + 1) if self.action in ("skip", "rollback") else range(0)


def read_decisions(folder: Path) -> list[BadStep]:
    path = folder / DECISIONS
    try:
        stored = json.loads(path.read_bytes())
        if stored["format"] != DECISIONS_FORMAT:
            raise ConfigError(
                f"{path} has the format {stored['format']}, and this release reads {DECISIONS_FORMAT}. "
                "Upgrade yunmo_megatron."
            )
        decisions = [BadStep(**entry) for entry in stored["steps"]]
        if not (isinstance(stored["steps"], list) and all(map(_is_sound, decisions))):
            raise ValueError
    except FileNotFoundError:
        return []
    except ConfigError:
        raise
    except (OSError, ValueError, KeyError, TypeError, RecursionError):
        raise ConfigError(
            f"{path} cannot be read. It lists the batches that this run passes over. Restore it; or delete it, and the "
            "run judges those steps anew."
        ) from None
    return decisions


def write_decisions(folder: Path, decisions: Iterable[BadStep]) -> None:
    stored = {"format": DECISIONS_FORMAT, "steps": [asdict(decision) for decision in decisions]}
    replace_text(folder / DECISIONS, json.dumps(stored, indent=1) + "\n")


def _is_sound(bad: BadStep) -> bool:
    counts = type(bad.step) is int and type(bad.first_step) is int and 0 < bad.first_step <= bad.step
    return counts and bad.cause in get_args(Cause) and bad.action in get_args(Action)
