"""One verification: record the job, its reference and the perturbed plain model, and compare them."""

import math
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.verification.blame import find_blame
from yunmo_megatron.verification.comparison import Tolerances, compare, measure_tolerances, uncompared
from yunmo_megatron.verification.crew import Crew
from yunmo_megatron.verification.plain import plain_model, shared_code
from yunmo_megatron.verification.recordings import Recording
from yunmo_megatron.verification.requests import Request, Sides
from yunmo_megatron.verification.results import Check, Report
from yunmo_megatron.verification.rounding import Rounding
from yunmo_megatron.verification.setups import Setup
from yunmo_megatron.verification.trials import Trial, TrialFailed

_PERTURBED_RUNS = 2
_BLIND = 0.5
"""A tolerance from which even a tensor of the wrong size may pass."""


@contextmanager
def crew_at_work(log_dir: Path | None = None) -> Iterator[Crew]:
    """Without `log_dir` the logs go to a temporary folder, which stays only if a run failed."""
    logs = log_dir or Path(tempfile.mkdtemp(prefix="yunmo-verify-"))
    with tempfile.TemporaryDirectory(prefix="yunmo-recordings-") as scratch:
        crew = Crew(logs, Path(scratch))
        try:
            yield crew
        finally:
            if log_dir is None and not crew.has_failures:
                shutil.rmtree(logs)


class Verifier:
    """Args:
    say: Gets a line on what is being done.
    """

    def __init__(self, request: Request, sides: Sides, crew: Crew, say: Callable[[str], None] = lambda _: None) -> None:
        self.request, self.sides, self.crew, self.say = request, sides, crew, say
        self.tolerances: Tolerances | None = None

    def verify(self) -> Report:
        job = self.sides.job
        self.say(f"Running the job: {in_words(job)}")
        report = self.judge(job)
        report.notes += self.sides.notes
        if blind := sorted({check.tensor for check in report.checks if check.tolerance >= _BLIND}):
            report.notes.append(
                f"Rounding alone moves {len(blind)} tensors, such as {blind[0]}, so far that their tolerance is above "
                f"{_BLIND:.0%}. A finer precision checks them more closely; for updates, a larger --lr."
            )
        if self.request.blame and not report.equal:
            self.say("They differ. Looking for the smallest set-up that does:")
            report.blame = find_blame(job, self.sides.against, report, self.judge, self.say)
        return report

    def judge(self, job: Setup) -> Report:
        """Raises `ConfigError` if either side is refused."""
        plain, against = plain_model(job), self.sides.against
        report = Report(job=in_words(job), reference=in_words(against or plain))
        report.shared = shared_code(job, against or plain)
        trial = Trial("job", job, None, None, self.request.allowed_changes, self.request.stall_seconds)
        try:
            (recorded,) = self.crew.record(trial)
        except TrialFailed as failure:
            if failure.refused:
                raise ConfigError(str(failure).rpartition("error: ")[2]) from None
            return replace(report, failure=str(failure))
        try:
            reference, tolerances = self._reference(job, plain, recorded)
        except TrialFailed as failure:
            cause = str(failure).rpartition("error: ")[2] if failure.refused else f"\n{failure}"
            raise ConfigError(f"The reference did not run, so nothing was compared. {cause}") from None
        report.unfired = recorded.unfired
        if reference.unmatched:
            first = next(iter(reference.unmatched.values()))
            advice = "If a patch does that on purpose, declare it with changes_maths=True."
            if against:
                raise ConfigError(f"{first} Both sides of --against must be one model. {advice}")
            checks = [Check(1, "shape", name, math.inf, 0.0) for name in reference.unmatched]
            return replace(report, checks=checks, notes=[f"{first} {advice}"])
        report.checks = compare(recorded, reference, tolerances)
        report.uncompared = uncompared(recorded, reference, report.checks)
        if report.equal and not recorded.has_update(self.request.steps):
            raise ConfigError(f"The job stopped before step {self.request.steps} was done. Let it run to its end.")
        if not any(check.kind == "output" for check in report.checks):
            report.notes.append("No layer's output is compared: that needs a model with a `decoder`, as GPTModel has.")
        return report

    def _reference(self, job: Setup, plain: Setup, recorded: Recording) -> tuple[Recording, Tolerances]:
        """The tolerances of the first comparison also serve those of `--blame`, unless the optimizer is another."""
        against, rounding = self.sides.against, Rounding.of(job.run)
        if self.tolerances is None or rounding != Rounding.of(self.sides.job.run) or not recorded.has_update(1):
            self.say("Running the plain model, as it is and with noise of the size of the job's rounding")
            rounding = rounding.coarser(Rounding.of(against.run)) if against else rounding
            noisy = [Trial("perturbed", plain, recorded, (rounding, seed)) for seed in range(_PERTURBED_RUNS)]
            exact, *moved = self.crew.record(Trial("plain", plain, recorded), *noisy)
            if exact.unmatched:
                return exact, {}
            tolerances = measure_tolerances(recorded, exact, moved, rounding)
            self.tolerances = self.tolerances or tolerances
            if against is None:
                return exact, tolerances
        else:
            tolerances = self.tolerances
        return self.crew.record(Trial("reference", against or plain, recorded))[0], tolerances


def in_words(setup: Setup) -> str:
    run = setup.run
    axes = ", ".join(f"{axis} {size}" for axis, size in setup.axes.items())
    ranks = f"{setup.world} ranks ({axes})" if setup.world > 1 else "one rank"
    precision = " and ".join(filter(None, (run.precision.dtype, run.precision.quantization)))
    patches = ", ".join(setup.patches) + "".join(f"; without {change}" for change in sorted(setup.switched_off))
    layers = "Transformer Engine's layers, " * run.backend.uses_te
    script = f"{setup.script.path.name}, " if setup.script else ""
    return f"{ranks} on {setup.device}, {precision}, {script}{layers}with {patches}"
