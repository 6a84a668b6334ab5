"""The declaration of a patch: its changes, its options, and the runs that it can serve."""

import inspect
import re
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any

from yunmo_megatron.config.engine import TrainingEngineConfig
from yunmo_megatron.description import Device, Feature, Options, Run
from yunmo_megatron.errors import refusal
from yunmo_megatron.registry.changes import Alias, Change, Changes, Hook
from yunmo_megatron.registry.options import Option

__all__ = ["Alias", "Change", "Device", "Hook", "Patch"]

Check = Callable[[Run, Options], Iterable[str]]


@dataclass(eq=False)
class Patch(Changes):
    """A named set of changes, with the conditions under which they may be made."""

    name: str
    summary: str = ""
    """One line; by default the first line of the declaring module's docstring."""
    _: KW_ONLY
    options: Mapping[str, Option] = field(default_factory=dict)
    requires: Sequence[str] = ()
    """Patches that are switched on with this one."""
    conflicts: Sequence[str] = ()
    refuses: Sequence[str] = ()
    """Megatron's flags, without the leading dashes, that it cannot work with."""
    serves: Sequence[str] = ()
    """Megatron's flags that it takes over, so that what stock Megatron needs for them no longer applies."""
    replaces_te: bool = False
    """Whether `train` and `plan` switch it on where only flags that it serves would lead to Transformer Engine.
    If it then refuses a run that works on those layers, they run instead."""
    provides: Sequence[Feature] = ()
    flag: str | None = None
    """A command-line switch, without the leading dashes, that turns it on."""
    tensor_axes: tuple[str, str] | None = None
    """Its options that divide the mesh's tensor-parallel ranks into an X and a Y axis."""
    saves_memory: Mapping[int, str] = field(default_factory=dict)
    """Command-line words that `plan` may suggest when a run does not fit, by their cost in speed: 0 none, 100 most.

    Words of equal cost, from any patches, are tried together.
    """
    order: int = 100
    """A lower one is applied first, and so runs nearer to the original. Names break ties."""
    supports: Mapping[str, str] = field(default_factory=dict)
    """Distribution name to version specifier, such as `{"megatron-core": "==0.21.*"}`."""
    optional_imports: Sequence[str] = ()
    """Modules that its targets use if they are installed. One that fails to load is hidden, with a warning."""
    default: bool = False
    without_it: str = ""
    """A sentence on what a run loses when the patch, being on only by default, steps aside for a flag."""
    device: Device | None = None
    """The only kind of device that it works on."""
    enabled_by: Callable[[TrainingEngineConfig], bool] | None = None
    engine_defaults: Mapping[str, Any] = field(default_factory=dict)
    """Values for engine fields that are unset when the patch is on."""
    engine_requires: Mapping[str, Any] = field(default_factory=dict)
    """The same, but another explicit value is an error."""
    engine_off: Mapping[str, Any] = field(default_factory=dict)
    """Engine fields as they are when the patch is off. The first is its switch."""
    model_keys: Sequence[str] = ()
    """Keys of the `model` section that take effect through this patch."""
    precedes: str | None = None
    """A class of which no instance may exist yet. A class whose constructor it patches counts as one too."""
    changes_maths: bool = False
    """Whether a checkpoint must be resumed with this patch as it was, on or off."""
    fast_paths: Sequence[str] = ()
    """If it changes the maths: its changes that only do so faster. `yunmo verify`'s plain model leaves them out."""
    checks: list[Check] = field(default_factory=list, init=False, repr=False)
    estimates: list[Hook] = field(default_factory=list, init=False, repr=False)
    choosers: list[Hook] = field(default_factory=list, init=False, repr=False)

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[a-z][a-z0-9]*(-[a-z0-9]+)*", self.name):
            raise ValueError(f"a patch's name is lower-case words joined by dashes, not {self.name!r}")
        if self.name in ("engine", "model", "megatron"):
            raise ValueError(f"{self.name!r} names a recipe section and cannot name a patch")
        if not self.summary:
            declaring_module = sys._getframe(2).f_globals  # past the generated __init__
            self.summary = inspect.cleandoc(declaring_module.get("__doc__") or "").partition("\n")[0]

    @property
    def switch(self) -> str | None:
        """The engine field that switches it on and off, if any."""
        return next(iter(self.engine_off), None)

    def check[F: Check](self, hook: F) -> F:
        """`hook(run, options)` yields a sentence, with the remedy, for each reason why the patch cannot serve `run`.

        It must be a pure function that imports neither torch nor Megatron. `plan`, `train`, `run` and `apply` all
        call it, and the planner also calls it on other layouts, to find one to suggest.
        """
        self.checks.append(hook)
        return hook

    def estimate[F: Hook](self, hook: F) -> F:
        """`hook(stage, options)` records in `stage.execution` what the patch does to a rank's memory and traffic.

        `stage` is a `yunmo_megatron.planning.stage.Stage`. The hook imports neither torch nor Megatron.
        """
        self.estimates.append(hook)
        return hook

    def choose[F: Hook](self, hook: F) -> F:
        """`hook(run, options, is_named)` returns options that suit the run's flags, for `plan` and `train`.

        They are taken only if the user has set none of them. `is_named` is false if a flag alone switched the patch on.
        """
        self.choosers.append(hook)
        return hook

    def problems(self, run: Run) -> Iterator[str]:
        """Every reason why it cannot serve `run`, from `refuses` and its checks."""
        yield from self.refusals(flag for flag in self.refuses if run.flags.get(flag))
        for check in self.checks:
            yield from check(run, run.patches[self.name])

    def refusals(self, flags: Iterable[str]) -> list[str]:
        """The usual sentence for each of these Megatron flags, which it cannot work with."""
        return [str(refusal(self.name, flag)) for flag in flags]
