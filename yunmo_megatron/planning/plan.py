"""From layers of recipes to one plan: the patches that are on, and Megatron's flags."""

import math
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from typing import Any

from yunmo_megatron.config.recipe import Recipe, load_recipe
from yunmo_megatron.description import Device, Run
from yunmo_megatron.errors import ConfigError, Problems
from yunmo_megatron.model.mesh import AXIS_FLAGS, split_tensor_ranks
from yunmo_megatron.planning.backend import unserved_flags
from yunmo_megatron.planning.checks import check_run
from yunmo_megatron.planning.describe import describe
from yunmo_megatron.planning.flags import Flags, normalize, to_namespace
from yunmo_megatron.planning.foreign import translate
from yunmo_megatron.planning.options import move_flags_to_options, own_flags
from yunmo_megatron.planning.review import te_flags
from yunmo_megatron.planning.yielding import fit_to_flags
from yunmo_megatron.registry import Catalog, Patch, Request, Selection, resolve
from yunmo_megatron.registry.manifest import build_manifest

DATA_SOURCES = ("data-path", "mock-data", "train-data-path", "data-args-path", "per-split-data-args-path")
_ALTERNATIVES = (
    ("bf16", "fp16"),
    ("train-iters", "train-samples"),
    ("lr-decay-iters", "lr-decay-samples", "train-samples"),
    ("lr-warmup-iters", "lr-warmup-fraction", "lr-warmup-samples"),
    ("step-batch-size-schedule", "rampup-batch-size"),
    DATA_SOURCES,
)
"""Setting one flag of a group takes the others out of earlier recipes."""


@dataclass
class Plan:
    """What recipes and a command line come to: the patches that are on, and Megatron's flags."""

    selection: Selection
    flags: Flags
    """As the user set them."""
    layers: Sequence[Recipe]
    """The recipes that it was made from, the command line last."""
    chosen: Flags = field(default_factory=dict)
    """Flags set for the user; None takes one out."""
    notes: list[str] = field(default_factory=list)
    """Lines to show before the run starts."""
    catalog: Catalog = field(default_factory=Catalog.installed, repr=False)
    own_script: bool = False
    """Whether the flags are for a user's script."""

    @property
    def final_flags(self) -> Flags:
        return {flag: value for flag, value in (self.flags | self.chosen).items() if value is not None}

    @property
    def has_data_source(self) -> bool:
        return any(flag in self.flags for flag in (*DATA_SOURCES, "valid-data-path", "test-data-path"))

    @property
    def lacks_a_gpu(self) -> bool:
        """Whether there is no GPU, and no patch that makes Megatron run without one."""
        return self.selection.device == "cpu" and all(patch.device != "cpu" for patch in self.selection.patches)

    def default(self, flag: str, value: object = True) -> None:
        """Set a flag for the user, unless the user has set it."""
        if flag not in self.flags:
            self.chosen.setdefault(flag, value)

    def describe(self, world: int | None = None) -> Run:
        """The run on `world` ranks; by default on the fewest that its layout needs."""
        selection = self.selection
        return describe(
            self.flags,
            to_namespace(self.final_flags),
            selection.patches,
            options=selection.options,
            engine=selection.engine,
            model=selection.model,
            device=selection.device,
            world=world,
            own_script=self.own_script,
        )

    def check(self, world: int | None = None) -> None:
        """Refuse a run that cannot work on `world` ranks. Flags without effect are added to `notes`."""
        self.notes += check_run(self.describe(world), self.selection.patches, self.catalog)


def make_plan(
    layers: Sequence[Recipe],
    visible_device: Callable[[], Device],
    check: Callable[[Plan], None] = lambda plan: None,
    *,
    own_script: bool = False,
    catalog: Catalog | None = None,
) -> Plan:
    """Merge recipes, of which later ones win.

    `check` is first called on the plan as it would be for a GPU, so that most mistakes show before `visible_device`
    has to import torch. `catalog` is by default that of the installed patches.
    """
    catalog = catalog or Catalog.installed()
    unmentioned = (patch for patch in catalog if all(patch.name not in layer.switches for layer in layers))
    implied = [
        patch.name for patch in unmentioned if patch.replaces_te and _spares_te(patch, layers) and not own_script
    ]
    can_run, refusal = False, None

    def check_choice(plan: Plan) -> None:
        """Whose layers run is decided for a GPU and the fewest ranks, so that every command decides alike."""
        nonlocal can_run
        if not can_run:
            replace(plan, notes=[]).check()
            can_run = True
        check(plan)

    for choice in (implied, []) if implied else ():
        try:
            plan = _plan_with(choice, layers, visible_device, check_choice, own_script, catalog)
        except ConfigError as error:
            if can_run:
                raise
            refusal = error
            continue
        if refusal:
            plan.notes.append(f"Transformer Engine's layers run in place of {', '.join(implied)}. {refusal}")
        return plan
    return _plan_with(implied, layers, visible_device, check, own_script, catalog)


def _plan_with(
    implied: Sequence[str],
    layers: Sequence[Recipe],
    visible_device: Callable[[], Device],
    check: Callable[[Plan], None],
    own_script: bool,
    catalog: Catalog,
) -> Plan:
    """`implied` names the patches that are on because they spare the run Transformer Engine."""
    places = {key: place for layer in layers for key, place in layer.places.items()}
    taken = {flag for patch in catalog for flag in own_flags(patch)}
    translations = [translate(layer.megatron, taken) for layer in layers]
    translated = [replace(layer, megatron=own.flags) for layer, own in zip(layers, translations, strict=True)]
    notes = [note for own in translations for note in own.notes]
    with _all_at_once([problem for own in translations for problem in own.problems], places) as problems:
        switches = dict.fromkeys(implied, "on") | _switches(translated, catalog)
        request = Request(
            named=[name for name, switch in switches.items() if switch == "on"],
            excluded=[name for name, switch in switches.items() if switch == "off"],
            allowed=[name for name, switch in switches.items() if switch == "auto"],
        )
        flags: Flags = {}
        for layer in translated:
            problems += _merge(layer, request, flags, catalog)

        def checked(selection: Selection) -> Plan:
            plan = Plan(selection, dict(flags), layers, notes=list(notes), catalog=catalog, own_script=own_script)
            # A recipe names its patches. A bare command line is a Megatron job, which knows of none.
            bare = all(place == "--set" for place in places.values())
            plan.selection = fit_to_flags(
                request, selection, catalog, lambda other: replace(plan, selection=other).describe(), adds=bare
            )
            plan.flags |= _flags_of_grid(plan)
            check(plan)
            return plan

        def checked_device() -> Device:
            checked(resolve(request, catalog, lambda: "cuda"))
            return "cuda" if problems else visible_device()

        return checked(resolve(request, catalog, checked_device))


def manifest_of_recipe(recipe: str) -> dict[str, Any]:
    """The manifest that a run of this recipe would write, for a checkpoint that has none."""
    plan = make_plan(load_recipe(recipe), lambda: "cpu")
    flags = {flag: value for flag, value in plan.flags.items() if flag not in ("load", "tokenizer-model")}
    return build_manifest(plan.selection) | {"megatron": flags, "tokenizer": None}


def _flags_of_grid(plan: Plan) -> Flags:
    """What Megatron is told under two-dimensional tensor parallelism. A script may still have to give a size."""
    options = plan.selection.options
    sizes = [options[patch.name][axis] for patch in plan.selection.patches for axis in patch.tensor_axes or ()]
    if not sizes or (plan.own_script and not all(sizes)):
        return {}
    ranks = math.prod(split_tensor_ranks(plan.flags.get(AXIS_FLAGS["tensor"], 1), *sizes))
    return {AXIS_FLAGS["tensor"]: ranks} | ({"sequence-parallel": True} if ranks > 1 else {})


def _switches(layers: Sequence[Recipe], catalog: Catalog) -> dict[str, str]:
    switches: dict[str, str] = {}
    for layer in layers:
        for patch in catalog:  # a flag that only a patch knows, such as --context-parallel-algo, asks for it
            if any(flag in layer.megatron for flag in own_flags(patch)):
                switches[patch.name] = "off" if layer.megatron.get(patch.flag or "") is False else "on"
            if switches.get(patch.name) == "off" and patch.switch in layer.engine:
                del switches[patch.name]  # a later engine setting decides
        switches.update(layer.switches)
    return switches


def _spares_te(patch: Patch, layers: Sequence[Recipe]) -> bool:
    """Whether the flags need Transformer Engine's layers without this patch, and not with it."""
    flags: Flags = {}
    for flag, value in (item for layer in layers for item in layer.megatron.items()):
        with suppress(ConfigError):  # a patch's own flag, or a mistake that `_merge` reports
            flags[flag] = normalize(flag, value)
    return bool(te_flags(flags)) and not te_flags(unserved_flags(flags, [patch]))


def _merge(layer: Recipe, request: Request, flags: Flags, catalog: Catalog) -> list[str]:
    """Returns what is wrong with the layer's flags, which are left out."""
    for name, switch in layer.switches.items():
        if switch != "off" or name not in catalog.patches:
            continue
        patch = catalog[name]
        if patch.flag and (asking := [flag for flag in own_flags(patch) if layer.megatron.get(flag)]):
            raise ConfigError(f"Patch '{name}' is switched off, but --{asking[0]} asks for it. Drop one of the two.")
        key = patch.switch
        if key in layer.engine and layer.engine[key] != patch.engine_off[key]:
            raise ConfigError(f"Patch '{name}' is switched off, but engine.{key} asks for it. Drop one of the two.")
    for patch in catalog:  # switching a patch off by its engine field takes what an earlier layer set for it
        key = patch.switch
        if key in layer.engine and layer.engine[key] == patch.engine_off[key]:
            request.engine = {name: value for name, value in request.engine.items() if name not in patch.engine_off}
    request.engine.update(layer.engine)
    request.model.update(layer.model)
    new_flags, options = dict(layer.megatron), {name: dict(given) for name, given in layer.options.items()}
    asked_for = {*request.named, *(name for patch in catalog if patch.name in request.named for name in patch.requires)}
    for patch in catalog:
        if not isinstance(new_flags.pop(patch.flag or "", True), bool):
            raise ConfigError(f"--{patch.flag} is a switch, and takes no value.")
        if patch.name in asked_for:
            move_flags_to_options(
                patch, new_flags, options.setdefault(patch.name, {}), request.options.get(patch.name, {})
            )
        elif patch.flag:  # a later layer may switch off what this one's flags ask for
            new_flags = {flag: value for flag, value in new_flags.items() if flag not in own_flags(patch)}
    for name, given in options.items():
        request.options.setdefault(catalog[name].name, {}).update(given)
    problems = []
    for flag, value in new_flags.items():
        try:
            value = normalize(flag, value)
        except ConfigError as error:
            problems.append(str(error))
            continue
        rivals = [
            other for group in _ALTERNATIVES if flag in group and value for other in group if other not in new_flags
        ]
        for dropped in (flag, *rivals):
            flags.pop(dropped, None)
        if value is not None:
            flags[flag] = value
    return problems


@contextmanager
def _all_at_once(problems: list[str], places: dict[str, str]) -> Iterator[list[str]]:
    """Raise one error for `problems`, those that the block adds to them, and any that it raises."""
    try:
        yield problems
    except ConfigError as error:
        problems += error.problems if isinstance(error, Problems) else [str(error)]
    if problems:
        raise Problems(_placed(problem, places) for problem in problems)


def _placed(message: str, places: dict[str, str]) -> str:
    """With the file and line in front, if it is about a setting that a recipe holds."""
    found = []
    for path, place in places.items():
        section, _, key = path.partition(".")
        spellings = {"megatron": [f"--{key}"], "patches": [f"Unknown patch '{key}'"]}.get(
            section, [path, f"option '{key}'"]
        )
        matches = (re.search(re.escape(spelling) + r"(?![\w-])", message) for spelling in spellings)
        found += [(match.start(), place) for match in matches if match and match.start() < 40 and place != "--set"]
    return f"{min(found)[1]}: {message}" if found else message
