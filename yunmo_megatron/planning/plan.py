"""From layers of recipes to one plan: the patches that are on, and Megatron's flags."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from yunmo_megatron.config.recipe import Recipe, load_recipe
from yunmo_megatron.description import Device, Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.checks import check_run
from yunmo_megatron.planning.describe import describe
from yunmo_megatron.planning.flags import Flags, normalize, to_namespace
from yunmo_megatron.planning.options import move_flags_to_options, own_flags
from yunmo_megatron.registry import Catalog, Request, Selection, resolve
from yunmo_megatron.registry.manifest import build_manifest

_DATA_SOURCES = ("data-path", "mock-data", "train-data-path", "data-args-path", "per-split-data-args-path")
_ALTERNATIVES = (
    ("bf16", "fp16"),
    ("train-iters", "train-samples"),
    ("lr-decay-iters", "lr-decay-samples", "train-samples"),
    ("lr-warmup-iters", "lr-warmup-fraction", "lr-warmup-samples"),
    _DATA_SOURCES,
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

    @property
    def final_flags(self) -> Flags:
        return {flag: value for flag, value in (self.flags | self.chosen).items() if value is not None}

    @property
    def has_data_source(self) -> bool:
        return any(flag in self.flags for flag in _DATA_SOURCES)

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
        )

    def check(self, world: int | None = None) -> None:
        """Refuse a run that cannot work on `world` ranks. Flags without effect are added to `notes`."""
        self.notes += check_run(self.describe(world), self.selection.patches, self.catalog)


def make_plan(
    layers: Sequence[Recipe], visible_device: Callable[[], Device], check: Callable[[Plan], None] = lambda plan: None
) -> Plan:
    """Merge recipes, of which later ones win.

    `check` is first called on the plan as it would be for a GPU, so that most mistakes show before `visible_device`
    has to import torch.
    """
    catalog = Catalog.installed()
    places = {key: place for layer in layers for key, place in layer.places.items()}
    with _placed(places):
        switches = _switches(layers, catalog)
        request = Request(
            named=[name for name, switch in switches.items() if switch == "on"],
            excluded=[name for name, switch in switches.items() if switch == "off"],
            allowed=[name for name, switch in switches.items() if switch == "auto"],
        )
        flags: Flags = {}
        for layer in layers:
            _merge(layer, request, flags, catalog)

        def checked_device() -> Device:
            check(Plan(resolve(request, catalog, lambda: "cuda"), dict(flags), layers, catalog=catalog))
            return visible_device()

        plan = Plan(resolve(request, catalog, checked_device), flags, layers, catalog=catalog)
        check(plan)
    return plan


def manifest_of_recipe(recipe: str) -> dict[str, Any]:
    """The manifest that a run of this recipe would write, for a checkpoint that has none."""
    plan = make_plan(load_recipe(recipe), lambda: "cpu")
    flags = {flag: value for flag, value in plan.flags.items() if flag not in ("load", "tokenizer-model")}
    return build_manifest(plan.selection) | {"megatron": flags, "tokenizer": None}


def _switches(layers: Sequence[Recipe], catalog: Catalog) -> dict[str, str]:
    switches: dict[str, str] = {}
    for layer in layers:
        for patch in catalog:  # a flag that only a patch knows, such as --context-parallel-algo, asks for it
            if any(flag in layer.megatron for flag in own_flags(patch)):
                switches[patch.name] = "on"
            if switches.get(patch.name) == "off" and patch.switch in layer.engine:
                del switches[patch.name]  # a later engine setting decides
        switches.update(layer.switches)
    return switches


def _merge(layer: Recipe, request: Request, flags: Flags, catalog: Catalog) -> None:
    for name, switch in layer.switches.items():
        if switch != "off" or name not in catalog.patches:
            continue
        patch = catalog[name]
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
    for patch in catalog:
        if patch.name in request.named:
            move_flags_to_options(
                patch, new_flags, options.setdefault(patch.name, {}), request.options.get(patch.name, {})
            )
    for name, given in options.items():
        request.options.setdefault(catalog[name].name, {}).update(given)
    for flag, value in new_flags.items():
        value = normalize(flag, value)
        rivals = [
            other for group in _ALTERNATIVES if flag in group and value for other in group if other not in new_flags
        ]
        for dropped in (flag, *rivals):
            flags.pop(dropped, None)
        if value is not None:
            flags[flag] = value


@contextmanager
def _placed(places: dict[str, str]) -> Iterator[None]:
    """Put the file and line in front of an error about a setting that a recipe holds."""
    try:
        yield
    except ConfigError as error:
        message, found = str(error), []
        for path, place in places.items():
            section, _, key = path.partition(".")
            spellings = {"megatron": [f"--{key}"], "patches": [f"Unknown patch '{key}'"]}.get(
                section, [path, f"option '{key}'"]
            )
            matches = (re.search(re.escape(spelling) + r"(?![\w-])", message) for spelling in spellings)
            found += [(match.start(), place) for match in matches if match and match.start() < 40 and place != "--set"]
        raise (ConfigError(f"{min(found)[1]}: {message}") if found else error) from None
