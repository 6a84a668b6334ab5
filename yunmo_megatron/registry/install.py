"""Applying a selection of patches, all or nothing, and taking it back."""

from __future__ import annotations

import gc
import logging
from collections.abc import Collection, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from importlib import metadata
from types import CodeType, ModuleType
from typing import Any, Self

from packaging.specifiers import SpecifierSet

from yunmo_megatron.description import Run
from yunmo_megatron.errors import DriftError, PatchError
from yunmo_megatron.registry.aliases import check_alias, install_aliases
from yunmo_megatron.registry.changes import Change
from yunmo_megatron.registry.optional import hide_broken
from yunmo_megatron.registry.patch import Patch
from yunmo_megatron.registry.resolve import Selection
from yunmo_megatron.registry.rewrite import rewritten_code
from yunmo_megatron.registry.settings import Settings
from yunmo_megatron.registry.slots import Layer, Slot, rebind
from yunmo_megatron.registry.targets import Target, check_signature, locate


@dataclass(eq=False)
class _Active:
    patch: Patch
    settings: Settings
    handles: int = 0
    extras: ExitStack = field(default_factory=ExitStack)
    """Takes back the patch's aliases and set-ups."""

    @property
    def changes(self) -> list[Change]:
        """Those to make: all that are neither mere checks nor switched off."""
        return [c for c in self.patch.changes if c.kind != "use" and c.name not in self.settings.switched_off]


_active: dict[str, _Active] = {}
_in_force: list[Settings] = []
_slots: list[Slot] = []


class Handle:
    """Patches that are in force. A patch that several handles hold stays until the last is undone."""

    def __init__(self, selection: Selection) -> None:
        self.selection = selection
        self._held = [_active[patch.name] for patch in selection.patches]
        self.settings = {active.patch.name: active.settings for active in self._held}
        for active in self._held:
            active.handles += 1

    def report(self) -> dict[str, bool]:
        """For each patch, whether it has fired in this process."""
        return {name: settings.fired for name, settings in self.settings.items()}

    def report_changes(self) -> dict[str, dict[str, bool]]:
        """For each patch, and each of its named changes, whether that has fired in this process."""
        return {name: settings.fired_changes() for name, settings in self.settings.items()}

    def undo(self) -> None:
        """Put back the very objects that were there. A second call does nothing."""
        held, self._held = self._held, []
        for active in held:
            active.handles -= 1
        _remove([active for active in held if active.handles == 0])

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def install(selection: Selection, run: Run | None = None) -> Handle:
    """Check every target of every patch, and only then change anything.

    Args:
        run: The run's description, which the hooks find as `settings.run`, if it is known already.
    """
    for patch in selection.patches:
        if (active := _active.get(patch.name)) and not _same_settings(active, patch, selection):
            raise PatchError(f"Patch '{patch.name}' is already applied with other settings. Undo that first.")
    new = [_Active(p, Settings(p.name, selection)) for p in selection.patches if p.name not in _active]
    for first in new:
        for second in _active.values():
            if second.patch.name in first.patch.conflicts or first.patch.name in second.patch.conflicts:
                raise PatchError(f"Patch '{first.patch.name}' conflicts with '{second.patch.name}', which is on.")
    plan = _plan(new)
    _refuse_if_built([active.patch for active in new])
    try:
        for active in new:
            _active[active.patch.name] = active
            _in_force.append(active.settings)
            active.settings.run, active.settings.in_force = run, _in_force
            aliases = [a for a in active.patch.aliases if a.change_name not in active.settings.switched_off]
            install_aliases(aliases, active.extras)
            for name in (*(a.change_name for a in aliases), *(c.name for c in active.changes if c.kind == "assign")):
                active.settings.mark_ran(name)
        _restack(plan)
        for active in new:
            for setup in active.patch.setups:
                if setup.__name__ not in active.settings.switched_off:
                    active.extras.enter_context(contextmanager(setup)(active.settings))
                    active.settings.mark_ran(setup.__name__)
            if all(change.kind in ("assign", "use") for change in active.patch.changes):
                active.settings.mark_fired()  # nothing of it runs later
    except BaseException:
        _remove(new)
        raise
    return Handle(selection)


def check(patch: Patch) -> list[str]:
    """Everything about the installed packages that would stop this patch. It imports the targets, and no more."""
    problems = _version_problems(patch)
    if problems:
        return problems  # its targets may not even import
    for warning in hide_broken(patch.optional_imports):
        logging.getLogger(__name__).warning(warning)
    for alias in patch.aliases:
        with _collect(problems, f"alias {alias.name}"):
            check_alias(alias)
    for change in [*patch.changes, *([Change(kind="use", target=patch.precedes)] if patch.precedes else [])]:
        with _collect(problems, change.target):
            if change.hook is None and change.kind not in ("rewrite", "use"):
                raise PatchError(f"{change.kind}() was not used as a decorator, so it has no hook")
            slot = slot_of(change)
            check_signature(change, slot.original)
            edits = tuple(c for c in patch.changes if c.kind == "rewrite" and c.target == change.target)
            if edits and change is edits[-1]:
                rewritten_code(*slot.source, edits)
    return problems


def prepare(patches: Sequence[Patch], switched_off: Collection[str] = ()) -> None:
    """Import the targets and compile the rewrites, so that forks of this process apply `patches` quickly.

    Nothing is changed, and a problem is left for `install` to report.

    Args:
        switched_off: Changes that will be left out, as `patch.change`.
    """
    edits: dict[str, tuple[Change, ...]] = {}
    for patch in (patch for patch in patches if not check(patch)):
        own = [c for c in patch.changes if c.kind == "rewrite" and f"{patch.name}.{c.name}" not in switched_off]
        for target in {change.target for change in own}:
            edits[target] = (*edits.get(target, ()), *(change for change in own if change.target == target))
            with _collect([], target):  # undoing a patch asks for the code without its edits
                rewritten_code(*slot_of(edits[target][0]).source, edits[target])


def slot_of(change: Change, known: Sequence[Slot] = ()) -> Slot:
    """The slot that holds the change's target. A function that two modules export has one slot."""
    target = locate(change.target, may_inherit=change.kind == "use")
    for slot in (*_slots, *known):
        if slot.target == target or (
            _is_function_of_module(target) and _is_function_of_module(slot.target) and target.stored is slot.current
        ):
            return slot
    return Slot(target)


def _is_function_of_module(target: Target) -> bool:
    return isinstance(target.owner, ModuleType) and callable(target.stored)


def _plan(new: list[_Active]) -> dict[Slot, tuple[list[Layer], CodeType | None]]:
    problems = [f"{active.patch.name}: {problem}" for active in new for problem in check(active.patch)]
    layers: dict[Slot, list[Layer]] = {}
    for active in new if not problems else []:
        for change in active.changes:
            slot = slot_of(change, list(layers))
            layers.setdefault(slot, list(slot.layers)).append(Layer(active.patch, change, active.settings))
    plan = {}
    for slot, stacked in layers.items():
        with _collect(problems, stacked[-1].change.target):
            plan[slot] = stacked, slot.compile(stacked)
    if problems:
        raise DriftError(
            "Nothing was patched, because:\n"
            + "".join(f"  - {problem}\n" for problem in problems)
            + "Install the supported versions (see `yunmo doctor`), leave these patches off, or mend your own."
        )
    return plan


def _restack(plan: dict[Slot, tuple[list[Layer], CodeType | None]]) -> None:
    moves = []
    try:
        for slot, (layers, code) in plan.items():
            if slot not in _slots:
                _slots.append(slot)
            previous = slot.current
            slot.stack(layers, code)
            if isinstance(slot.target.owner, ModuleType):
                moves.append((previous, slot))
    finally:
        rebind(moves)
        _slots[:] = [slot for slot in _slots if slot.layers]


def _remove(leaving: list[_Active]) -> None:
    gone = [active.patch for active in leaving]
    plan = {}
    for slot in _slots:
        layers = [layer for layer in slot.layers if layer.patch not in gone]
        if len(layers) != len(slot.layers):
            plan[slot] = layers, slot.compile(layers)
    _restack(plan)
    with ExitStack() as stack:
        for active in leaving:
            _active.pop(active.patch.name, None)
            stack.push(active.extras)
        _in_force[:] = [active.settings for active in _active.values()]


def _refuse_if_built(patches: list[Patch]) -> None:
    classes: dict[type, str] = {}
    for patch in patches:
        classes.update((locate(c.target).owner, patch.name) for c in patch.changes if _on_constructor(c))
        if patch.precedes:
            classes[locate(patch.precedes).stored] = patch.name

    def built() -> type | None:
        kinds = set(map(type, gc.get_objects()))
        return next((base for kind in kinds for base in kind.__mro__ if base in classes), None)

    if classes and built():
        gc.collect()  # a model that was dropped lives on in reference cycles
        if found := built():
            raise PatchError(
                f"Patch '{classes[found]}' comes too late: a {found.__name__} has already been built, and "
                "would run unpatched. Apply patches before building the model."
            )


def _on_constructor(change: Change) -> bool:
    return change.kind != "use" and change.target.endswith(".__init__")


def _same_settings(active: _Active, patch: Patch, selection: Selection) -> bool:
    def view(settings: Settings) -> list[Any]:
        return [
            settings.patches[patch.name],
            settings.switched_off,
            settings.device,
            [getattr(settings.engine, key) for key in (*patch.engine_defaults, *patch.engine_off)],
            [getattr(settings.model, key) for key in patch.model_keys],
        ]

    return active.patch is patch and view(active.settings) == view(Settings(patch.name, selection))


def _version_problems(patch: Patch) -> list[str]:
    problems = []
    for package, specifier in patch.supports.items():
        try:
            version = metadata.version(package)
        except metadata.PackageNotFoundError:
            problems.append(f"needs {package}{specifier}, which is not installed")
        else:
            if not SpecifierSet(specifier).contains(version, prereleases=True):
                problems.append(f"supports {package}{specifier}, but {version} is installed")
    return problems


@contextmanager
def _collect(problems: list[str], subject: str) -> Iterator[None]:
    try:
        yield
    except PatchError as error:
        problems.append(f"{subject}: {error}")
