"""The kinds of change that a patch can declare. Declaring one changes nothing and imports nothing."""

import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

Hook = Callable[..., Any]
Kind = Literal["wrap", "before", "after", "replace", "rewrite", "assign", "use"]


@dataclass(kw_only=True, eq=False)
class Change:
    """One change to one target, which is written `package.module:Class.attribute`."""

    kind: Kind
    target: str
    hook: Hook | None = None
    given_name: str | None = None
    proof: bool = False
    """Whether running it counts as the patch having fired."""
    order: int | None = None
    """Its place among the changes to this target, if that is not the patch's."""
    parameters: tuple[str, ...] = ()
    """Parameters that the target must have."""
    anchor: str = ""
    before: str = ""
    after: str = ""
    becomes: str | None = None

    @property
    def name(self) -> str:
        """What reports call it, and what switches it off. Changes that only work together share a name."""
        hook_name = getattr(self.hook, "__name__", "")
        return self.given_name or (hook_name if hook_name.isidentifier() else re.split(r"[:.]", self.target)[-1])


@dataclass(frozen=True)
class Alias:
    """`name` imports as the module `source`; `importers` are modules that try `name` as they load."""

    name: str
    source: str
    importers: tuple[str, ...]

    @property
    def change_name(self) -> str:
        return f"import_{self.name.rpartition('.')[2]}"


@dataclass(eq=False)
class Changes:
    """A list of declared changes. A `Patch` is one, and a large patch can `include` one from each of its files.

    A change is named after its hook, unless `name=` is given. With `proof=False`, running the hook does not count as
    the patch having fired: use it for a hook that only prepares, or that decides whether to act.
    """

    changes: list[Change] = field(default_factory=list, init=False, repr=False)
    aliases: list[Alias] = field(default_factory=list, init=False, repr=False)
    setups: list[Callable[..., Iterator[None]]] = field(default_factory=list, init=False, repr=False)

    @property
    def change_names(self) -> list[str]:
        names = [change.name for change in self.changes if change.kind != "use"]
        names += [alias.change_name for alias in self.aliases] + [setup.__name__ for setup in self.setups]
        return list(dict.fromkeys(names))

    def include(self, *others: "Changes") -> None:
        for other in others:
            self.changes += other.changes
            self.aliases += other.aliases
            self.setups += other.setups

    def wrap[F: Hook](self, target: str, *, proof: bool = True, name: str | None = None) -> Callable[[F], F]:
        """`hook(original, settings, *args, **kwargs)` runs in place of the target.

        Parameters that the hook names must be the target's, in its order; the rest pass through.
        """
        return self._add(Change(kind="wrap", target=target, proof=proof, given_name=name))

    def before[F: Hook](
        self, target: str, *parameters: str, proof: bool = True, name: str | None = None, order: int | None = None
    ) -> Callable[[F], F]:
        """`hook(arguments, settings)` may edit the dict of a call's arguments. `parameters` are those that it uses.

        `order` takes the place of the patch's for this change alone. A higher one runs earlier.
        """
        change = Change(kind="before", target=target, proof=proof, parameters=parameters, given_name=name, order=order)
        return self._add(change)

    def after[F: Hook](self, target: str, *, proof: bool = True, name: str | None = None) -> Callable[[F], F]:
        """`hook(instance, settings)` follows a constructor, and `hook(result, settings)` any other function.

        A value other than None that the hook returns becomes the result.
        """
        return self._add(Change(kind="after", target=target, proof=proof, given_name=name))

    def replace[F: Hook](self, target: str, *, proof: bool = True, name: str | None = None) -> Callable[[F], F]:
        """`hook(settings, ...)` runs in place of the target, and must take exactly the target's parameters."""
        return self._add(Change(kind="replace", target=target, proof=proof, given_name=name))

    def assign[F: Hook](self, target: str, *, name: str | None = None) -> Callable[[F], F]:
        """The target, which need not be a function, becomes `hook(value, settings)`."""
        return self._add(Change(kind="assign", target=target, given_name=name))

    def rewrite[F: Hook](
        self,
        target: str,
        anchor: str,
        *,
        before: str = "",
        after: str = "",
        becomes: str | None = None,
        proof: bool = True,
        name: str | None = None,
    ) -> Callable[[F], F]:
        """Edit the target's source at `anchor`: statements, or an expression, that must occur exactly once.

        `before` and `after` are statements to insert, and `becomes` replaces the anchor. Used as a decorator, this
        lets the new code call `hook(settings, ...)` by the hook's name, leaving out `settings`.
        """
        if not (before or after or becomes):
            raise ValueError(f"the rewrite of {target} changes nothing: give before=, after= or becomes=")
        change = Change(kind="rewrite", target=target, proof=proof, given_name=name, anchor=anchor)
        change.before, change.after, change.becomes = before, after, becomes
        return self._add(change)

    def uses(self, target: str, *parameters: str) -> None:
        """Check at start-up that something which the hooks rely on exists, with these parameters."""
        self._add(Change(kind="use", target=target, parameters=parameters))

    def alias(self, name: str, source: str, *, importers: Sequence[str] = ()) -> None:
        """Make `import name` give the module `source`, unless a real module has that name.

        `importers` lists, in import order, the modules that guard that import with `try`. They import it again.
        """
        self.aliases.append(Alias(name, source, tuple(importers)))

    def setup[F: Callable[..., Iterator[None]]](self, hook: F) -> F:
        """`hook(settings)` is a generator: it makes any other change, yields, and then takes the change back."""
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
