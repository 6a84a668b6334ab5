"""Finding a target, and checking that it still has the shape that a change expects."""

from __future__ import annotations

import importlib
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from inspect import Parameter
from typing import Any

from yunmo_megatron.errors import DriftError, suggest
from yunmo_megatron.registry.changes import Change

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


@dataclass(frozen=True)
class Target:
    owner: Any
    """The module or class that holds it."""
    name: str

    @property
    def stored(self) -> Any:
        """The attribute as it is stored, with any staticmethod or classmethod still around it."""
        return inspect.getattr_static(self.owner, self.name)


def locate(target: str, *, may_inherit: bool = False) -> Target:
    module_name, _, path = target.partition(":")
    try:
        found: Any = importlib.import_module(module_name)
    except ImportError as error:
        raise DriftError(f"its module cannot be imported ({error})") from error
    for name in path.split("."):
        owner = found
        try:
            found = inspect.getattr_static(owner, name)
        except AttributeError:
            raise DriftError(f"'{name}' does not exist. {suggest(name, dir(owner))}") from None
    # Shadowing an inherited Python method would hide later patches of the class that defines it.
    if not may_inherit and name not in vars(owner) and inspect.isfunction(bare(found)):
        raise DriftError(f"it is inherited; it is defined as {bare(found).__qualname__}")
    return Target(owner, name)


def bare(stored: object) -> Any:
    """The function inside a staticmethod or classmethod; anything else as it is."""
    return stored.__func__ if isinstance(stored, staticmethod | classmethod) else stored


def check_signature(change: Change, stored: object) -> None:
    """Raise DriftError unless `change` can work with the function `stored`."""
    if change.kind == "assign" or (change.kind == "use" and not change.parameters):
        return
    if not callable(bare(stored)):
        raise DriftError(f"it is a {type(stored).__name__}, not a function")
    if change.kind in ("after", "rewrite"):
        return
    if change.kind in ("before", "use"):
        theirs = _parameters(bare(stored))
        if missing := [name for name in change.parameters if name not in {p.name for p in theirs}]:
            raise DriftError(f"it has no parameter '{missing[0]}'; its signature is {_show(theirs)}")
        return
    assert change.hook is not None
    ours = _parameters(change.hook)[2 if change.kind == "wrap" else 1 :]
    if change.kind == "wrap" and [p.kind for p in ours] == list(_VARIADIC):
        return
    theirs = _parameters(bare(stored))
    if not (_passes_through(ours, theirs) if change.kind == "wrap" else _same(ours, theirs)):
        raise DriftError(f"its signature is {_show(theirs)}, but the patch was written for {_show(ours)}")


def _parameters(function: Callable[..., object]) -> list[Parameter]:
    try:
        return list(inspect.signature(function).parameters.values())
    except ValueError:
        raise DriftError("its signature cannot be read; wrap it with (*args, **kwargs)") from None


def _same(ours: list[Parameter], theirs: list[Parameter]) -> bool:
    return [(p.name, p.kind, p.default) for p in ours] == [(p.name, p.kind, p.default) for p in theirs]


def _passes_through(ours: list[Parameter], theirs: list[Parameter]) -> bool:
    """Whether every call that suits `theirs` reaches a wrapper with the meaning that it expects."""
    named = [p for p in ours if p.kind not in _VARIADIC]
    leading = [p.name for p in named if p.kind in _POSITIONAL]
    by_name = {p.name: p for p in theirs}
    if leading != [p.name for p in theirs if p.kind in _POSITIONAL][: len(leading)]:
        return False
    if any(p.name not in by_name or p.default != by_name[p.name].default for p in named):
        return False
    # A keyword-only parameter of the wrapper would miss a value that is passed by position.
    if any(p.kind is p.KEYWORD_ONLY and by_name[p.name].kind is not p.KEYWORD_ONLY for p in named):
        return False
    kinds = {p.kind for p in ours}
    unnamed = {p.kind for p in theirs if p.name not in {p.name for p in named}}
    return (Parameter.VAR_POSITIONAL in kinds or unnamed <= {Parameter.KEYWORD_ONLY, Parameter.VAR_KEYWORD}) and (
        Parameter.VAR_KEYWORD in kinds or unnamed <= {Parameter.POSITIONAL_ONLY, Parameter.VAR_POSITIONAL}
    )


def _show(parameters: list[Parameter]) -> str:
    return str(inspect.Signature([p.replace(annotation=Parameter.empty) for p in parameters]))
