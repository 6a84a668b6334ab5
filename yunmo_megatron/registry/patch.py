"""The declaration of a patch. Declaring changes nothing and imports nothing."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from yunmo_megatron.registry.options import Option

if TYPE_CHECKING:
    from yunmo_megatron.config.engine import TrainingEngineConfig
    from yunmo_megatron.registry.settings import Settings

Device = Literal["cpu", "cuda"]
Hook = Callable[..., Any]
Kind = Literal["wrap", "before", "after", "replace", "rewrite", "assign", "use"]


@dataclass(kw_only=True, eq=False)
class Change:
    """One change to one target, which is written `package.module:Class.attribute`."""

    kind: Kind
    target: str
    hook: Hook | None = None
    proof: bool = False
    """Whether running it counts as the patch having fired."""
    parameters: tuple[str, ...] = ()
    """Parameters that the target must have."""
    anchor: str = ""
    before: str = ""
    after: str = ""
    becomes: str | None = None


@dataclass(frozen=True)
class Alias:
    """`name` imports as the module `source`; `importers` are modules that try `name` as they load."""

    name: str
    source: str
    importers: tuple[str, ...]


@dataclass(eq=False)
class Patch:
    """A named set of changes, with the conditions under which they may be made."""

    name: str
    summary: str = ""
    """One line; the first line of the declaring module's docstring if not given."""
    _: KW_ONLY
    options: Mapping[str, Option] = field(default_factory=dict)
    requires: Sequence[str] = ()
    """Patches that are switched on with this one."""
    conflicts: Sequence[str] = ()
    refuses: Sequence[str] = ()
    """Megatron's flags, without dashes in front, that it cannot work with."""
    order: int = 100
    """Lower is applied first, and so sits nearer to the original. Names break ties."""
    supports: Mapping[str, str] = field(default_factory=dict)
    """Distribution name to version specifier, such as `{"megatron-core": "==0.21.*"}`."""
    default: bool = False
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
    """A class of which no instance may exist yet. A patched constructor's class is such a class anyway."""
    changes_maths: bool = False
    """Whether a checkpoint must be resumed with this patch as it was, on or off."""
    changes: list[Change] = field(default_factory=list, init=False, repr=False)
    aliases: list[Alias] = field(default_factory=list, init=False, repr=False)
    setups: list[Callable[[Settings], Iterator[None]]] = field(default_factory=list, init=False, repr=False)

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

    def wrap[F: Hook](self, target: str, *, proof: bool = True) -> Callable[[F], F]:
        """`hook(original, settings, *args, **kwargs)` runs in place of the target.

        Parameters that the hook names must be the target's, in its order; the rest pass through.
        """
        return self._add(Change(kind="wrap", target=target, proof=proof))

    def before[F: Hook](self, target: str, *parameters: str, proof: bool = True) -> Callable[[F], F]:
        """`hook(arguments, settings)` may edit the dict of a call's arguments. Name those that it uses."""
        return self._add(Change(kind="before", target=target, proof=proof, parameters=parameters))

    def after[F: Hook](self, target: str, *, proof: bool = True) -> Callable[[F], F]:
        """`hook(instance, settings)` follows a constructor; `hook(result, settings)` anything else.

        A value other than None that the hook returns becomes the result.
        """
        return self._add(Change(kind="after", target=target, proof=proof))

    def replace[F: Hook](self, target: str, *, proof: bool = True) -> Callable[[F], F]:
        """`hook(settings, ...)` stands in for the target, and must take exactly the target's parameters."""
        return self._add(Change(kind="replace", target=target, proof=proof))

    def assign[F: Hook](self, target: str) -> Callable[[F], F]:
        """The target, which need not be a function, becomes `hook(value, settings)`."""
        return self._add(Change(kind="assign", target=target))

    def rewrite[F: Hook](
        self,
        target: str,
        anchor: str,
        *,
        before: str = "",
        after: str = "",
        becomes: str | None = None,
        proof: bool = True,
    ) -> Callable[[F], F]:
        """Edit the target's source at `anchor`, statements or an expression that must occur exactly once.

        Used as a decorator, it lets the new code call `hook(settings, ...)` by its name, without `settings`.
        """
        if not (before or after or becomes):
            raise ValueError(f"the rewrite of {target} changes nothing: give before=, after= or becomes=")
        return self._add(
            Change(
                kind="rewrite", target=target, proof=proof, anchor=anchor, before=before, after=after, becomes=becomes
            )
        )

    def uses(self, target: str, *parameters: str) -> None:
        """Check, without changing it, something that the hooks rely on."""
        self._add(Change(kind="use", target=target, parameters=parameters))

    def alias(self, name: str, source: str, *, importers: Sequence[str] = ()) -> None:
        """Make `import name` give the module `source`, unless a real module has that name.

        `importers` lists, in import order, modules that guard that import with `try`. They try again.
        """
        self.aliases.append(Alias(name, source, tuple(importers)))

    def setup[F: Callable[[Settings], Iterator[None]]](self, hook: F) -> F:
        """`hook(settings)` is a generator: it makes any other change, yields, and takes the change back."""
        self.setups.append(hook)
        return hook

    def _add[F: Hook](self, change: Change) -> Callable[[F], F]:
        if not re.fullmatch(r"[\w.]+:[\w.]+", change.target):
            raise ValueError(f"a target is written 'package.module:Class.attribute', not {change.target!r}")
        self.changes.append(change)

        def attach(hook: F) -> F:
            change.hook = hook
            return hook

        return attach
