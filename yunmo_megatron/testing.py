"""`yunmo verify` for a patch author's tests."""

import multiprocessing
import os
import pickle
import sys
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from functools import cache
from pathlib import Path

from yunmo_megatron.config.recipe import Recipe
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry import Catalog, Patch
from yunmo_megatron.verification.requests import Against, Request, recipes_of, sides_of
from yunmo_megatron.verification.results import Report
from yunmo_megatron.verification.setups import Script
from yunmo_megatron.verification.wording import report_lines

__all__ = ["NotEquivalent", "Report", "assert_equivalent"]


class NotEquivalent(AssertionError):
    """Its message is what `yunmo verify` would print."""

    def __init__(self, report: Report) -> None:
        super().__init__("\n".join(report_lines(report)))
        self.report = report


def assert_equivalent(
    flags: str,
    *,
    patches: Sequence[Patch] = (),
    against: str | None = None,
    script: str | Path | None = None,
    script_arguments: Sequence[str] = (),
    world_size: int | None = None,
    steps: int = 2,
    shrink: bool = False,
    blame: bool = False,
) -> Report:
    """Raise `NotEquivalent` unless the job computes what the plain model does, and `ConfigError` if it cannot run.

    The ranks are forks of one helper process, which later calls use again. The caller's process is never patched.

    Args:
        flags: As for `yunmo train`: `--recipe`, `--patch`, `--no-patch`, `--set` and Megatron's flags.
        patches: Patches to switch on as well. They need not be installed. One that never fires is a `ConfigError`.
        against: Flags that turn the job into the reference, in place of the plain model.
        script: Your own training script, which is started as `yunmo run` starts it.
        script_arguments: Those of its arguments that are not Megatron's.
        world_size: The job's ranks; by default the fewest that its layout needs.
        steps: The optimizer steps to compare.
        shrink: Whether to cut the model down to a few layers, experts and tokens.
        blame: Whether to look for the smallest set of patches, axes and flags that differs.
    """
    import cloudpickle  # a patch's hooks may be closures

    __tracebackhide__ = True
    *recipes, typed = recipes_of(flags)
    installed = Catalog.installed().patches
    own_script = None if script is None else Script(Path(script), tuple(script_arguments))
    request = Request(
        layers=[*recipes, Recipe(switches={patch.name: "on" for patch in patches}), typed],
        against=None if against is None else Against.of(against, own_script),
        world=world_size,
        steps=steps,
        shrink=shrink,
        blame=blame,
        script=own_script,
        extra_patches=tuple(patch for patch in patches if installed.get(patch.name) is not patch),
    )
    report = _helper().submit(_verify, cloudpickle.dumps(request), sys.path, dict(os.environ), Path.cwd()).result()
    if not report.equal:
        raise NotEquivalent(report)
    for patch in patches:
        if all(f"{patch.name}.{change}" in report.unfired for change in patch.change_names):
            raise ConfigError(
                f"Patch '{patch.name}' never fired, so the comparison says nothing about it. Give flags under which "
                "it has work to do."
            )
    return report


@cache
def _helper() -> ProcessPoolExecutor:
    """The caller may have started CUDA or threads, which a fork of it could not use."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _verify(pickled: bytes, path: list[str], environment: dict[str, str], folder: Path) -> Report:
    sys.path[:] = path
    os.environ.clear()
    os.environ.update(environment)
    os.chdir(folder)
    from yunmo_megatron.verification.verifier import Verifier, crew_at_work

    request = pickle.loads(pickled)
    sides = sides_of(request)
    with crew_at_work() as crew:
        return Verifier(request, sides, crew).verify()
