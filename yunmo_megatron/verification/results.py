"""What `yunmo verify` finds, as plain values."""

import math
import re
from dataclasses import dataclass, field
from typing import Any, Literal

VERIFY_FORMAT = "yunmo-verify-v1"
Kind = Literal["shape", "weight", "input", "output", "routes", "loss", "gradient", "norm", "update"]
"""In the order of a step. A "weight" is the copy that the model computed with, and an "update" the master weight.

A "shape" is checked before the first step, and listed only for a weight that the two sides do not have alike.
"""


@dataclass(frozen=True)
class Check:
    """One tensor of one step. Both figures are relative to the reference's tensor; for an update, to its change."""

    step: int
    kind: Kind
    tensor: str
    error: float
    tolerance: float

    @property
    def passed(self) -> bool:
        return self.error <= self.tolerance

    @property
    def share(self) -> float:
        """Of the tolerance, that the error takes up."""
        return self.error / self.tolerance if self.tolerance else math.inf if self.error else 0.0

    @property
    def layer(self) -> str | None:
        """As checkpoints name it, such as `decoder.layers.3` or `embedding`; None for a figure of the whole step."""
        if self.kind in ("input", "loss", "norm"):
            return None
        return re.findall(r"^(\w+\.layers\.\d+|decoder\.\w+|\w+)", self.tensor)[0]

    def to_json(self) -> dict[str, Any]:
        error = self.error if math.isfinite(self.error) else None
        return {**vars(self), "error": error, "layer": self.layer, "passed": self.passed}


@dataclass(frozen=True)
class Blame:
    guilty: list[str]
    """Without any one of these, the difference goes away."""
    needed: list[str]
    """The others cannot run without these, which may or may not share the guilt."""
    trials: int


@dataclass(kw_only=True)
class Report:
    job: str
    reference: str
    """Each side, in words."""
    checks: list[Check] = field(default_factory=list)
    """In the order of computation."""
    failure: str | None = None
    """What the job said as it failed, if it did not get through its steps."""
    notes: list[str] = field(default_factory=list)
    unfired: dict[str, str] = field(default_factory=dict)
    """The changes that are not covered because they never fired, as `patch.change`, each with any reason it gave."""
    shared: list[str] = field(default_factory=list)
    """The patches and the user's files that run on both sides."""
    uncompared: list[str] = field(default_factory=list)
    """The tensors that only one side showed, such as the output of a layer that the job runs without calling it."""
    blame: Blame | None = None

    @property
    def differences(self) -> list[Check]:
        return [check for check in self.checks if not check.passed]

    @property
    def equal(self) -> bool:
        return self.failure is None and not self.differences

    def to_json(self) -> dict[str, Any]:
        return {
            "format": VERIFY_FORMAT,
            "equal": self.equal,
            "job": self.job,
            "reference": self.reference,
            "first_difference": self.differences[0].to_json() if self.differences else None,
            "failure": self.failure,
            "blame": self.blame and vars(self.blame),
            "notes": self.notes,
            "not_covered": {"never_fired": self.unfired, "on_both_sides": self.shared, "on_one_side": self.uncompared},
            "checks": [check.to_json() for check in self.checks],
        }
