"""From layers of recipes to one plan: the patches that are on, and Megatron's flags."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

from yunmo_megatron.config.parsing import parse_scalar
from yunmo_megatron.config.recipe import Recipe, load_recipe
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry import Catalog, Patch, Request, Selection, resolve
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.registry.patch import Device
from yunmo_megatron.training.flags import Flags, is_megatron_flag, normalize

_DATA_SOURCES = ("data-path", "mock-data", "train-data-path", "data-args-path", "per-split-data-args-path")
_ALTERNATIVES = (
    ("bf16", "fp16"),
    ("train-iters", "train-samples"),
    ("lr-decay-iters", "lr-decay-samples", "train-samples"),
    ("lr-warmup-iters", "lr-warmup-fraction", "lr-warmup-samples"),
    _DATA_SOURCES,
)
"""Setting one of these takes the others out of earlier layers."""


@dataclass
class Plan:
    selection: Selection
    flags: Flags
    """As the user set them."""
    layers: Sequence[Recipe]
    chosen: Flags = field(default_factory=dict)
    """Flags set for the user; None takes one out."""
    notes: list[str] = field(default_factory=list)

    @property
    def final_flags(self) -> Flags:
        return {flag: value for flag, value in (self.flags | self.chosen).items() if value is not None}

    @property
    def has_data_source(self) -> bool:
        return any(flag in self.flags for flag in _DATA_SOURCES)

    def default(self, flag: str, value: Any = True) -> None:
        if flag not in self.flags:
            self.chosen.setdefault(flag, value)


def make_plan(
    layers: Sequence[Recipe], visible_device: Callable[[], Device], check: Callable[[Plan], None] = lambda plan: None
) -> Plan:
    """Later layers win. `check` first sees the plan for a GPU, so that a mistake shows before the slow look for one."""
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
            check(Plan(resolve(request, catalog, lambda: "cuda"), dict(flags), layers))
            return visible_device()

        plan = Plan(resolve(request, catalog, checked_device), flags, layers)
        check(plan)
    return plan


def manifest_of_recipe(recipe: str) -> dict[str, Any]:
    """For a checkpoint that no run of ours saved."""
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


def own_flags(patch: Patch) -> list[str]:
    """Flags that set the patch's options, and that Megatron does not know."""
    return [flag for option in patch.options.values() for flag in option.flags if not is_megatron_flag(flag)]


def _merge(layer: Recipe, request: Request, flags: Flags, catalog: Catalog) -> None:
    for name in (name for name, switch in layer.switches.items() if switch == "off" and name not in catalog.broken):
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
    own, options = dict(layer.megatron), {name: dict(given) for name, given in layer.options.items()}
    for patch in catalog:
        if patch.name in request.named:
            _flags_to_options(patch, own, options.setdefault(patch.name, {}), request.options.get(patch.name, {}))
    for name, given in options.items():
        request.options.setdefault(catalog[name].name, {}).update(given)
    for flag, value in own.items():
        value = normalize(flag, value)
        rivals = [other for group in _ALTERNATIVES if flag in group and value for other in group if other not in own]
        for dropped in (flag, *rivals):
            flags.pop(dropped, None)
        if value is not None:
            flags[flag] = value


def _flags_to_options(patch: Patch, flags: Flags, given: dict[str, Any], earlier: dict[str, Any]) -> None:
    """Move each flag that stands for an option out of `flags`, so that the later of the two spellings wins."""
    for name, option in patch.options.items():
        if not any(flag in flags for flag in option.flags):
            continue
        current = given.get(name, earlier.get(name, option.default))
        parts = list(option.convert(current, f"{patch.name}.{name}")) if len(option.flags) > 1 else [current]
        for index, flag in enumerate(option.flags):
            if flag in flags:
                parts[index] = _option_value(flag, flags.pop(flag), option.default)
        value = option.convert(parts if len(parts) > 1 else parts[0], f"--{option.flags[0]} ({patch.name}.{name})")
        if name in given and value != option.convert(given[name], f"{patch.name}.{name}"):
            raise ConfigError(f"{patch.name}.{name} is {given[name]}, but --{option.flags[0]} says {value}. Drop one.")
        given[name] = value


def _option_value(flag: str, value: Any, default: Any) -> Any:
    if is_megatron_flag(flag):
        value = normalize(flag, value)
        return bool(value) if isinstance(default, bool) else default if value is None else value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return parse_scalar(value) if isinstance(value, str) else value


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
