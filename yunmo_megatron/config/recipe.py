"""Recipes: YAML files with the sections `megatron`, `model`, `engine` and `patches`.

The command line is parsed into the same form, and applied on top of them.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from yunmo_megatron.config.engine import TRAINING_ENGINE_CONFIG_FIELDS
from yunmo_megatron.config.model import ModelGeometry
from yunmo_megatron.config.parsing import Section, load_yaml, parse_value
from yunmo_megatron.errors import ConfigError, suggest

RECIPE_FORMAT = "yunmo-recipe-v1"
BUILT_IN = Path(__file__).parent.parent / "recipes"
_FIELDS = {"engine": TRAINING_ENGINE_CONFIG_FIELDS, "model": tuple(ModelGeometry().to_dict())}
_TOP_LEVEL = ("engine", "patches", "megatron", "model", "extends", "continues", "format")
_MAX_EXTENDS = 32
OWN_TO_A_STAGE = (
    *("train-iters", "train-samples", "max-steps", "iterations-to-skip", "step-batch-size-schedule"),
    *("rampup-batch-size", "lr-warmup-iters", "lr-warmup-samples", "lr-warmup-fraction", "lr-warmup-init"),
    *("lr-decay-iters", "lr-decay-samples", "lr-wsd-decay-iters", "lr-wsd-decay-samples"),
    *("step-lr-rescale-schedule", "step-lr-rescale-warmup-samples", "use-checkpoint-opt-param-scheduler"),
    *("save", "load", "pretrained-checkpoint", "finetune", "no-load-optim", "no-load-rng", "ckpt-step"),
    *("override-ckpt-iteration", "moe-use-upcycling"),
)
"""The flags that a stage does not take over from the one before: its lengths, and where it starts and saves."""

Switch = Literal["on", "off", "auto"]


@dataclass(kw_only=True)
class Recipe:
    """The settings of one recipe file, or of the command line, before they are merged with any others.

    Flags and patches are spelled with dashes; fields and options with underscores.
    """

    engine: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    megatron: dict[str, Any] = field(default_factory=dict)
    """Megatron's flags, without their leading `--`."""
    switches: dict[str, Switch] = field(default_factory=dict)
    """For each patch that is named: "on", "off", or "auto", which is on if the device suits the patch."""
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    """Each patch's options, by the patch's name."""
    places: dict[str, str] = field(default_factory=dict)
    """For `section.key`, the file and line that set it, for error messages."""
    stage: str | None = None
    """The name of the stage of training that begins with this layer, if one does."""


def built_in_recipes() -> list[str]:
    """The names of the recipes that ship with the package."""
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def load_recipe(name: str) -> list[Recipe]:
    """Read a recipe and those that it extends or continues.

    Args:
        name: A built-in recipe's name, or a file's path.

    Returns:
        The recipes in the order in which they apply: the base first, and `name` last. Before one that continues
        another comes a layer that begins its stage.
    """
    files, chain = [], list[Path]()
    wanted: str | None = name
    while wanted is not None:
        path = _find(wanted, chain[-1] if chain else None)
        if path in chain or len(chain) > _MAX_EXTENDS:
            trail = " -> ".join(step.name for step in (*chain, path))
            raise ConfigError(f"Recipes extend one another in a cycle, or too deeply: {trail}.")
        chain.append(path)
        recipe, relation, wanted = _read(path)
        files.append((recipe, path.stem if relation == "continues" else None))
    layers: list[Recipe] = []
    for recipe, stage in reversed(files):
        if stage:
            ended = {flag: None for flag in OWN_TO_A_STAGE if last_value(layers, flag) is not None}
            layers.append(Recipe(stage=stage, megatron=ended | {"load": last_value(layers, "save")}))
        layers.append(recipe)
    return layers


def last_value(layers: Sequence[Recipe], flag: str) -> Any:
    """A Megatron flag's value in the last layer that has it, unchecked, and not in a list if it is a single one."""
    value = next((layer.megatron[flag] for layer in reversed(layers) if flag in layer.megatron), None)
    return value[0] if isinstance(value, list) and len(value) == 1 else value


def _find(name: str, extended_by: Path | None) -> Path:
    if (built_in := name.replace("_", "-")) in built_in_recipes():
        return BUILT_IN / f"{built_in}.yaml"
    path = (extended_by.parent if extended_by else Path()) / Path(name).expanduser()
    if not path.exists():
        where = f"{extended_by} extends '{name}', which" if extended_by else f"Recipe '{name}'"
        raise ConfigError(f"{where} is neither built in nor a file. {suggest(name, built_in_recipes())}")
    return path.resolve()


def _read(path: Path) -> tuple[Recipe, str | None, str | None]:
    """One file's settings; "extends" or "continues", if it does either; and the name of that other recipe."""

    def entries(parent: object, what: str, line: int) -> Iterable[tuple[str, Any, str, int]]:
        if parent is not None and not isinstance(parent, Section):
            raise ConfigError(f"{path}, line {line}: {what} must be a mapping of `name: value`, not {parent!r:.60}.")
        lines = parent.lines if parent else {}
        return [(key, value, f"{path}, line {lines[key]}", lines[key]) for key, value in (parent or {}).items()]

    recipe, relation, base = Recipe(), None, None
    for section, content, place, line in entries(load_yaml(path), "a recipe", 1):
        if section not in _TOP_LEVEL:
            raise ConfigError(f"{place}: unknown section '{section}'. {suggest(section, _TOP_LEVEL)}")
        if section == "format":
            if content != RECIPE_FORMAT:
                raise ConfigError(f"{place}: this release reads the format {RECIPE_FORMAT}, not {content!r}.")
            continue
        if section in ("extends", "continues"):
            if not isinstance(content, str):
                raise ConfigError(f"{place}: {section} takes one recipe's name or file, not {content!r:.60}.")
            if relation:
                raise ConfigError(f"{place}: a recipe extends another or continues it, not both. Keep one.")
            relation, base = section, content
            continue
        if section == "patches" and isinstance(content, list) and all(isinstance(name, str) for name in content):
            recipe.switches.update(dict.fromkeys((name.replace("_", "-") for name in content), "on"))
            continue
        for key, value, place, key_line in entries(content, section, line):
            if section != "patches":
                _set(recipe, section, key, _with_directory(value, path.parent), place)
                continue
            recipe.places[f"patches.{key}"] = place
            recipe.switches[key] = "off" if value is False else "auto" if value == "auto" else "on"
            if not isinstance(value, bool) and value != "auto":
                for option, setting, option_place, _ in entries(value, f"the options of {key}", key_line):
                    _set(recipe, key, option, setting, option_place)
    return recipe, relation, base


def _with_directory(value: object, directory: Path) -> object:
    if isinstance(value, list):
        return [_with_directory(item, directory) for item in value]
    return value.replace("{recipe_dir}", str(directory)) if isinstance(value, str) else value


def _set(recipe: Recipe, section: str, key: str, value: object, place: str) -> None:
    section = section.replace("_", "-")
    key = key.lstrip("-").replace("_", "-") if section == "megatron" else key.replace("-", "_")
    if section in _FIELDS and key not in _FIELDS[section]:
        raise ConfigError(f"{place}: unknown setting '{section}.{key}'. {suggest(key, _FIELDS[section])}")
    is_patch = section not in ("engine", "model", "megatron")
    settings = recipe.options.setdefault(section, {}) if is_patch else getattr(recipe, section)
    settings[key] = value
    recipe.places[f"{section}.{key}"] = place


def command_line_recipe(on: Sequence[str], off: Sequence[str], settings: Sequence[str], flags: Sequence[str]) -> Recipe:
    """The command line's settings as a recipe.

    Args:
        on: The values of `--patch`, each a comma-separated list of names.
        off: The values of `--no-patch`, likewise.
        settings: The values of `--set`, each `SECTION.KEY=VALUE`.
        flags: The remaining words, which are Megatron's flags and their values.
    """
    recipe = Recipe()
    switches: tuple[tuple[Switch, Sequence[str]], ...] = ("on", on), ("off", off)
    for switch, lists in switches:
        for name in filter(None, (name.strip().replace("_", "-") for names in lists for name in names.split(","))):
            if recipe.switches.setdefault(name, switch) != switch:
                raise ConfigError(f"Patch '{name}' is switched both on and off. Drop one of the two.")
    for setting in settings:
        path, equals, text = setting.partition("=")
        section, _, key = path.strip().partition(".")
        if not (equals and section and key):
            raise ConfigError(f"--set takes SECTION.KEY=VALUE, as in muonclip.qk_clip_tau=50, not '{setting}'.")
        try:
            _set(recipe, section, key, parse_value(text), "--set")
        except ValueError as error:
            raise (error if isinstance(error, ConfigError) else ConfigError(f"--set {setting}: {error}.")) from None
    flag = None
    for word in flags:
        if word.startswith("--"):
            spelling, equals, value = word.partition("=")
            flag = spelling[2:].replace("_", "-")
            recipe.megatron[flag] = [value] if equals else True
            recipe.places.pop(f"megatron.{flag}", None)
        elif flag is None:
            raise ConfigError(f"'{word}' follows no flag. Patches are joined by commas; a recipe follows --recipe.")
        else:
            recipe.megatron[flag] = [word] if recipe.megatron[flag] is True else [*recipe.megatron[flag], word]
    return recipe
