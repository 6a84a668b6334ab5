"""A report in words, for the terminal and for a failed test."""

from collections.abc import Iterator
from itertools import groupby
from typing import get_args

from yunmo_megatron.verification.results import Blame, Check, Kind, Report

_DIFFERENCES_SHOWN = 5
_KINDS: dict[Kind, tuple[str, str]] = {
    "shape": ("weights' shapes", "the shape of {}"),
    "weight": ("copies of weights", "the model's copy of {}, against its master weight"),
    "input": ("batches", "the batch's {}"),
    "output": ("layers' outputs", "the output of {}"),
    "routes": ("routers' choices", "the experts that {} chose from the same logits"),
    "loss": ("losses", "the {}"),
    "gradient": ("gradients", "the gradient of {}"),
    "norm": ("gradient norms", "the {}"),
    "update": ("weights' updates", "the update of {}"),
}
"""What many of a kind are called, and what one is."""


def report_lines(report: Report) -> Iterator[str]:
    yield f"Job:       {report.job}"
    yield f"Reference: {report.reference}"
    yield from report.notes
    yield from _not_covered(report)
    if report.checks:
        yield from ("", *_table(report.checks))
    yield ""
    if report.failure is not None:
        yield from (report.failure, "", "DIFFERENT: the job failed, as shown above.")
    elif report.differences:
        yield from _differences(report)
    else:
        yield f"EQUAL: all {len(report.checks)} tensors of {report.checks[-1].step} steps are within their tolerances."
    if report.blame:
        yield _blame(report.blame)


def _not_covered(report: Report) -> Iterator[str]:
    if report.shared:
        yield f"On both sides, so checked only where the two set-ups differ: {', '.join(report.shared)}."
    if report.uncompared:
        more = len(report.uncompared) - _DIFFERENCES_SHOWN
        listed = ", ".join(report.uncompared[:_DIFFERENCES_SHOWN]) + f" and {more} more" * (more > 0)
        yield f"Not compared, since only one side showed them: {listed}."
    if report.unfired:
        yield "Not covered, since they never fired:"
    for patch, changes in groupby(report.unfired.items(), lambda item: item[0].partition(".")[0]):
        names = (change.partition(".")[2] + f" ({why})" * bool(why) for change, why in changes)
        yield f"  {patch}: {', '.join(names)}"


def _table(checks: list[Check]) -> Iterator[str]:
    """For each kind, the tensor that comes nearest to its tolerance, or furthest past it."""
    yield f"{'':18}{'compared':>9}{'differ':>7}{'error':>10}{'tolerance':>10}  at its worst"
    for kind in get_args(Kind):
        if own := [check for check in checks if check.kind == kind]:
            worst, failed = max(own, key=lambda check: check.share), sum(not check.passed for check in own)
            where = f"  step {worst.step}, {worst.tensor}" if worst.error else ""
            yield f"{_KINDS[kind][0]:18}{len(own):9}{failed:7}{worst.error:10.1e}{worst.tolerance:10.1e}{where}"


def _differences(report: Report) -> Iterator[str]:
    first, *others = report.differences
    yield f"DIFFERENT, first{f' in {first.layer}' if first.layer else ''}: {_one(first)}"
    yield from (f"  then {_one(check)}" for check in others[:_DIFFERENCES_SHOWN])
    if len(others) > _DIFFERENCES_SHOWN:
        yield f"  and {len(others) - _DIFFERENCES_SHOWN} more"


def _one(check: Check) -> str:
    what = _KINDS[check.kind][1].format(check.tensor)
    return f"step {check.step}, {what}: error {check.error:.1e}, tolerance {check.tolerance:.1e}"


def _blame(blame: Blame) -> str:
    if not blame.guilty:
        line = "It differs without any optional patch or parallel axis too: suspect the precision, or the script."
        return f"BLAME: {', '.join(blame.needed)}, without which the job does not run." if blame.needed else line
    needed = f" These do not run without {', '.join(blame.needed)}." if blame.needed else ""
    return f"BLAME: {', together with '.join(blame.guilty)}.{needed}"
