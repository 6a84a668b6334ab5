"""Finding the smallest part of a job that still differs from its reference."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial, reduce

from yunmo_megatron.errors import YunmoError
from yunmo_megatron.planning.review import bears_on
from yunmo_megatron.verification.adjusting import STARTING_FLAGS
from yunmo_megatron.verification.plain import needed_patches, plain_model
from yunmo_megatron.verification.results import Blame, Report
from yunmo_megatron.verification.setups import FLAGS_OF_AXES, Setup

_NEVER_SUSPECTED = *STARTING_FLAGS, "init-method-std", "embedding-init-method-std", "expert-tensor-parallel-size"


@dataclass(frozen=True)
class _Suspect:
    name: str
    without: Callable[[Setup], Setup]
    patch: str | None = None
    """Set if the suspect is a whole patch."""


def find_blame(
    job: Setup, against: Setup | None, first: Report, judge: Callable[[Setup], Report], say: Callable[[str], None]
) -> Blame:
    """Take patches, parallel axes and flags away while the difference stays; then the changes of the patches left.

    Args:
        first: The job's own report.
        judge: Compares a variant of the job with its reference.
    """
    search = _Search(job, first, judge, say)
    suspects = search.narrow(_suspects(job, against))
    guilty = []
    for suspect in (suspect for suspect in suspects if suspect.name not in search.needed):
        changes = _changes_of(suspect.patch, search.setup, first) if suspect.patch else []
        if len(changes) > 1:
            changes = search.narrow(changes)
        guilty.append(suspect.name + f" ({', '.join(change.name for change in changes)})" * bool(changes))
    return Blame(guilty, [suspect.name for suspect in suspects if suspect.name in search.needed], search.trials)


class _Search:
    def __init__(self, job: Setup, first: Report, judge: Callable[[Setup], Report], say: Callable[[str], None]) -> None:
        self.setup, self.fails, self.judge, self.say = job, first.failure is not None, judge, say
        self.needed, self.trials = set[str](), 0
        self.verdicts: list[tuple[Setup, bool | None]] = []

    def narrow(self, suspects: Sequence[_Suspect]) -> list[_Suspect]:
        """Bisect, and return the suspects of which none can go. `setup` loses the others."""
        left = list(suspects)
        groups = [left[: len(left) // 2], left[len(left) // 2 :]]
        while True:
            count = len(left)
            while groups:
                group = groups.pop(0)
                if group and self._stays_without(group):
                    left = [suspect for suspect in left if suspect not in group]
                elif len(group) > 1:
                    groups[:0] = group[: len(group) // 2], group[len(group) // 2 :]
            if len(left) == count:
                return left
            groups = [[suspect] for suspect in left if suspect.name in self.needed]  # what needed them may have gone

    def _stays_without(self, group: Sequence[_Suspect]) -> bool:
        variant = reduce(lambda setup, suspect: suspect.without(setup), group, self.setup)
        verdict = True if variant == self.setup else self._differs(variant, group)
        if verdict:
            self.setup = variant
        if len(group) == 1:
            (self.needed.add if verdict is None else self.needed.discard)(group[0].name)
        return bool(verdict)

    def _differs(self, variant: Setup, group: Sequence[_Suspect]) -> bool | None:
        """None if the variant cannot run."""
        for known, verdict in self.verdicts:
            if known == variant:
                return verdict
        try:
            variant.plan()
            report = self.judge(variant)
        except YunmoError:
            verdict = None
        else:
            self.trials += 1
            verdict = False if report.equal else (report.failure is not None) == self.fails or None
            outcome = {True: "still differs", False: "equal", None: "fails in another way"}[verdict]
            self.say(f"  without {', '.join(suspect.name for suspect in group)}: {outcome}")
        self.verdicts.append((variant, verdict))
        return verdict


def _suspects(job: Setup, against: Setup | None) -> list[_Suspect]:
    """Axes come first: without them, the later trials need fewer ranks."""
    reference = against or plain_model(job)
    fixed = needed_patches(job, job.device) | (against.patches.keys() if against else set())
    of_axes = {flag for flags in FLAGS_OF_AXES.values() for flag in flags} - {"sequence-parallel"}
    flags = [flag for flag in job.flags if bears_on(flag) == "execution" and flag not in reference.flags]

    def restore(change: str, setup: Setup) -> Setup:
        return replace(setup, switched_off=setup.switched_off - {change})

    return [
        *(_Suspect(f"{axis} parallelism", partial(Setup.without_axis, axis=axis)) for axis in job.axes),
        *(
            _Suspect(f"--{flag}", partial(Setup.with_flags, changes={flag: None}))
            for flag in flags
            if flag not in (*of_axes, *_NEVER_SUSPECTED)
        ),
        *(
            _Suspect(f"the patch {name}", partial(Setup.without_patches, names=[name]), name)
            for name in reversed(list(job.patches))
            if name not in fixed
        ),
        *(_Suspect(f"--no-patch {change}", partial(restore, change)) for change in sorted(job.switched_off)),
    ]


def _changes_of(patch: str, setup: Setup, first: Report) -> list[_Suspect]:
    def leave_out(change: str, setup: Setup) -> Setup:
        return replace(setup, switched_off=setup.switched_off | {change})

    changes = (f"{patch}.{name}" for name in setup.catalog[patch].change_names)
    fired = [change for change in changes if change not in first.unfired and change not in setup.switched_off]
    return [_Suspect(change, partial(leave_out, change)) for change in fired]
