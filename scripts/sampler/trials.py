"""Running a draw on real ranks, and judging it against its reference."""

import gc
import math
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from scripts.sampler.draws import Draw, Leg, plain_leg
from scripts.sampler.models import COMMON, MODELS, STEPS
from tests.conftest import cut_text
from tests.runs import yunmo
from yunmo_megatron.registry import Handle
from yunmo_megatron.training.metrics import read_metrics

TOLERANCE = 1e-5
"""Relative, for each of `COMPARED` at each step."""
COMPARED = ("loss", "grad_norm", "lr")
_TIMEOUT_SECONDS = 120
Records = list[dict[str, Any]]


@dataclass(frozen=True)
class Outcome:
    verdict: Literal["passed", "refused", "FAILED"]
    detail: str = ""
    error: float = 0.0
    """The largest relative difference from the reference."""


@dataclass(frozen=True)
class Ended:
    statuses: list[int | None]
    """None for a rank that raised, hung or was killed."""
    output: str
    records: Records


class Trials:
    """Runs draws. They share a dataset, starting checkpoints and references, which are kept under `folder`."""

    def __init__(self, folder: Path) -> None:
        self.folder, self.references = folder, dict[tuple[str, Leg], Ended]()
        self.data = cut_text(folder, [1, 2, 5, 20, 45, 70, 150, 250])

    def judge(self, draw: Draw) -> Outcome:
        maths, records = f"{draw.maths} --load {self._start(draw.model)} --finetune", Records()
        with tempfile.TemporaryDirectory(dir=self.folder) as save:
            for index, leg in enumerate(draw.legs):
                saving = f"--save {save}" if draw.stop else ""
                stopping = f"--exit-interval {draw.stop}" if draw.stop and index == 0 else ""
                ended = self._train(f"{maths} {saving} {stopping}", leg)
                if set(ended.statuses) == {2} and not ended.records:
                    return Outcome("refused", "On resuming: " * index + _reason(ended.output))
                if set(ended.statuses) != {0}:
                    return Outcome("FAILED", f"start {index + 1} ended with {ended.statuses}:\n{ended.output[-2500:]}")
                if index and f"Resuming from step {draw.stop}," not in ended.output:
                    return Outcome("FAILED", f"it did not resume from step {draw.stop}:\n{ended.output[:1000]}")
                records += ended.records
        if (maths, draw.reference) not in self.references:
            self.references[maths, draw.reference] = self._train(maths, draw.reference)
        reference = self.references[maths, draw.reference]
        if reference.statuses != [0] or len(reference.records) != STEPS - ("skip" in draw.events):
            return Outcome("FAILED", f"the reference did not train:\n{reference.output[-2500:]}")
        return compare(records, reference.records)

    def _start(self, model: str) -> Path:
        """A checkpoint a few steps in, so that no weight is at its initial value."""
        start = self.folder / model
        if not start.exists():
            flags = f"{COMMON} {MODELS[model].flags} --init-method-std 0.1 --seed 7 --save {start}"
            ended = self._train(flags, plain_leg(MODELS[model]))
            if ended.statuses != [0]:
                raise RuntimeError(f"The model {model} does not train on one rank:\n{ended.output[-2500:]}")
        return start

    def _train(self, flags: str, leg: Leg) -> Ended:
        with tempfile.TemporaryDirectory(dir=self.folder) as logs:
            metrics = Path(logs) / "metrics.jsonl"
            command = f"train --metrics {metrics} --log-dir {logs} --data-path {self.data} {flags} {leg.flags}"
            try:
                statuses, output = yunmo(command, leg.world, prepare=_skip_tidying, timeout=_TIMEOUT_SECONDS)
            except AssertionError as crash:
                statuses, output = [None] * leg.world, str(crash)
            records = read_metrics(metrics) if metrics.exists() else []
            return Ended(statuses, output, [record for record in records if record["loss"] is not None])


def _skip_tidying() -> None:
    """A rank lives for a second. Collecting its garbage and taking its patches back would be a fifth of that."""
    gc.disable()
    Handle.__exit__ = lambda *_: None


def compare(actual: Records, expected: Records) -> Outcome:
    steps = [[record["step"] for record in records] for records in (actual, expected)]
    if steps[0] != steps[1]:
        return Outcome("FAILED", f"it trained steps {steps[0]}, and the reference {steps[1]}")
    largest, lines = 0.0, []
    for got, wanted in zip(actual, expected, strict=True):
        for key in COMPARED:
            error = math.inf if got[key] is None else abs(got[key] - wanted[key]) / abs(wanted[key])
            largest = max(largest, error)
            if not error <= TOLERANCE:
                lines.append(f"step {got['step']}: {key} is {got[key]}, not {wanted[key]} ({error:.1e})")
    return Outcome("FAILED" if lines else "passed", "\n".join(lines), largest)


def _reason(output: str) -> str:
    """The first sentence of the first error."""
    message = " ".join(output.partition("error: ")[2].partition("error: ")[0].split())
    return re.split(r"(?<=\.) (?=[A-Z])", message)[0]
