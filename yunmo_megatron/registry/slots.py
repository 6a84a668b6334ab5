"""A patched attribute: its original, and the changes stacked on it."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import CodeType, FunctionType, ModuleType
from typing import Any

from yunmo_megatron.errors import PatchError
from yunmo_megatron.registry import rewrite
from yunmo_megatron.registry.changes import Change
from yunmo_megatron.registry.patch import Patch
from yunmo_megatron.registry.settings import Settings
from yunmo_megatron.registry.targets import Target, bare


@dataclass(frozen=True, eq=False)
class Layer:
    """One change on a slot."""

    patch: Patch
    change: Change
    settings: Settings

    @property
    def order(self) -> int:
        return self.patch.order if self.change.order is None else self.change.order


class Slot:
    """A patched attribute. It is always rebuilt from the original, so patches may come and go in any order."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.original = self.current = target.stored
        self.inherited = target.name not in vars(target.owner)
        self.layers: list[Layer] = []
        self._source: tuple[FunctionType, CodeType] | None = None
        self._globals: list[str] = []
        self.bystanders: set[tuple[int, str]] = set()
        """Module globals that held the assigned value before the patch, and so must keep it when the patch goes."""

    @property
    def source(self) -> tuple[FunctionType, CodeType]:
        """The function that a rewrite edits, and its own code."""
        if self._source is None:
            function = rewrite.innermost(bare(self.original), self.target.name)
            self._source = function, function.__code__
        return self._source

    def compile(self, layers: Sequence[Layer]) -> CodeType | None:
        """Check that the layers can share this slot. Returns the code that their rewrites give, if any."""
        replacing = [layer for layer in layers if layer.change.kind == "replace"]
        rewriting = [layer for layer in _ordered(layers) if layer.change.kind == "rewrite"]
        if replacing and len(rivals := replacing + rewriting) > 1:
            raise PatchError(
                f"'{rivals[0].patch.name}' replaces it, which would discard the change that "
                f"'{rivals[1].patch.name}' makes. Switch one off."
            )
        if not rewriting:
            return None
        return rewrite.rewritten_code(*self.source, tuple(layer.change for layer in rewriting))

    def stack(self, layers: Sequence[Layer], code: CodeType | None) -> None:
        """Make these the slot's layers; `code` is what `compile` gave for them."""
        value = self.original
        for layer in _ordered(layers):
            if layer.change.kind == "assign":
                assert layer.change.hook is not None
                assigned = layer.change.hook(value, layer.settings)
                value = _copy(assigned) if isinstance(assigned, FunctionType) and assigned is not value else assigned
            elif layer.change.kind != "rewrite":
                wrapped = _wrapper(bare(value), layer, self.target.name)
                value = type(value)(wrapped) if isinstance(value, staticmethod | classmethod) else wrapped
        if value is not self.original or not self.inherited:
            setattr(self.target.owner, self.target.name, value)
        elif self.target.name in vars(self.target.owner):
            delattr(self.target.owner, self.target.name)
        self.layers, self.current = list(layers), value
        if self._source is not None:
            self._swap_code(code)

    def _swap_code(self, code: CodeType | None) -> None:
        function, original_code = self.source
        while self._globals:
            del function.__globals__[self._globals.pop()]
        for layer in self.layers:
            if layer.change.kind == "rewrite":
                names = {rewrite.global_name(layer.change, "mark"): layer.settings.marker(layer.change)}
                if layer.change.hook is not None:
                    hook = functools.partial(layer.change.hook, layer.settings)
                    names[rewrite.global_name(layer.change, "hook")] = hook
                function.__globals__.update(names)
                self._globals += names
        function.__code__ = code or original_code


def rebind(moves: Sequence[tuple[Any, Slot]]) -> None:
    """Wherever a module holds a slot's previous function or class, under any name, give it the current one."""
    moves = [(old, slot) for old, slot in moves if old is not slot.current and callable(old)]
    leaving = {id(old): (slot.current, slot.bystanders) for old, slot in moves}
    arriving = {id(slot.current): slot for _, slot in moves if slot.current is not slot.original}
    for _, slot in moves:
        slot.bystanders = set()
    watched = leaving.keys() | arriving.keys()
    for module in list(sys.modules.values()) if moves else ():
        # Straight to the dict: lazy modules import things when they are asked for attributes.
        namespace = object.__getattribute__(module, "__dict__") if issubclass(type(module), ModuleType) else {}
        if watched.isdisjoint(map(id, list(namespace.values()))):
            continue
        for name, value in list(namespace.items()):
            if id(value) in arriving:
                arriving[id(value)].bystanders.add((id(namespace), name))
            elif id(value) in leaving and (id(namespace), name) not in leaving[id(value)][1]:
                namespace[name] = leaving[id(value)][0]


def _copy(function: FunctionType) -> FunctionType:
    """A new function object, so that any module which holds it is known to have imported it from the target."""
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__, function.__closure__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    return copy


def _ordered(layers: Sequence[Layer]) -> list[Layer]:
    """Innermost first. A replacement goes under every wrapper, or it would discard them."""
    return sorted(layers, key=lambda layer: (layer.change.kind != "replace", layer.order, layer.patch.name))


def _wrapper(inner: Callable[..., Any], layer: Layer, name: str) -> Callable[..., Any]:
    hook, settings, kind = layer.change.hook, layer.settings, layer.change.kind
    assert hook is not None
    mark = settings.marker(layer.change)
    signature = inspect.signature(inner) if kind == "before" else None

    def patched(*args: object, **kwargs: object) -> Any:
        mark()
        if kind == "wrap":
            return hook(inner, settings, *args, **kwargs)
        if kind == "replace":
            return hook(settings, *args, **kwargs)
        if signature is not None:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            hook(bound.arguments, settings)
            return inner(*bound.args, **bound.kwargs)
        result = inner(*args, **kwargs)
        if name in ("__init__", "__post_init__"):
            hook(args[0], settings)
            return None
        changed = hook(result, settings)
        return result if changed is None else changed

    # torch.compile caches by code object, and gives up on one that it has seen under many guards.
    patched.__code__ = patched.__code__.replace(co_name=f"{name}[{layer.patch.name}]")
    return functools.wraps(inner)(patched)
