"""Recipes: what to train and how, in four sections. The command line is read into the same form."""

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
_TOP_LEVEL = ("engine", "patches", "megatron", "model", "extends", "format")
_MAX_EXTENDS = 32

Switch = Literal["on", "off", "auto"]


@dataclass(kw_only=True)
class Recipe:
    """One layer of settings. Flags and patches are spelled with dashes; fields and options with underscores."""

    engine: dict[str, Any] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    megatron: dict[str, Any] = field(default_factory=dict)
    switches: dict[str, Switch] = field(default_factory=dict)
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    places: dict[str, str] = field(default_factory=dict)
    """For `section.key`, the file and line where it stands."""


def built_in_recipes() -> list[str]:
    return sorted(path.stem for path in BUILT_IN.glob("*.yaml"))


def load_recipe(name: str) -> list[Recipe]:
    """A built-in recipe or a file, after those that it extends."""
    layers, chain = [], list[Path]()
    wanted: str | None = name
    while wanted is not None:
        path = _find(wanted, chain[-1] if chain else None)
        if path in chain or len(chain) > _MAX_EXTENDS:
            trail = " -> ".join(step.name for step in (*chain, path))
            raise ConfigError(f"Recipes extend one another in a cycle, or too deeply: {trail}.")
        chain.append(path)
        recipe, wanted = _read(path)
        layers.append(recipe)
    return layers[::-1]


def _find(name: str, extended_by: Path | None) -> Path:
    if (built_in := name.replace("_", "-")) in built_in_recipes():
        return BUILT_IN / f"{built_in}.yaml"
    path = (extended_by.parent if extended_by else Path()) / Path(name).expanduser()
    if not path.exists():
        where = f"{extended_by} extends '{name}', which" if extended_by else f"Recipe '{name}'"
        raise ConfigError(f"{where} is neither built in nor a file. {suggest(name, built_in_recipes())}")
    return path.resolve()


def _read(path: Path) -> tuple[Recipe, str | None]:
    def entries(parent: Any, what: str, line: int) -> Iterable[tuple[str, Any, str, int]]:
        if parent is not None and not isinstance(parent, Section):
            raise ConfigError(f"{path}, line {line}: {what} must be a mapping of `name: value`, not {parent!r:.60}.")
        lines = parent.lines if parent else {}
        return [(key, value, f"{path}, line {lines[key]}", lines[key]) for key, value in (parent or {}).items()]

    recipe, extends = Recipe(), None
    for section, content, place, line in entries(load_yaml(path), "a recipe", 1):
        if section not in _TOP_LEVEL:
            raise ConfigError(f"{place}: unknown section '{section}'. {suggest(section, _TOP_LEVEL)}")
        if section == "format":
            if content != RECIPE_FORMAT:
                raise ConfigError(f"{place}: this release reads the format {RECIPE_FORMAT}, not {content!r}.")
            continue
        if section == "extends":
            if not isinstance(content, str):
                raise ConfigError(f"{place}: extends takes one recipe's name or file, not {content!r:.60}.")
            extends = content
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
    return recipe, extends


def _with_directory(value: Any, directory: Path) -> Any:
    return value.replace("{recipe_dir}", str(directory)) if isinstance(value, str) else value


def _set(recipe: Recipe, section: str, key: str, value: Any, place: str) -> None:
    section = section.replace("_", "-")
    key = key.lstrip("-").replace("_", "-") if section == "megatron" else key.replace("-", "_")
    if section in _FIELDS and key not in _FIELDS[section]:
        raise ConfigError(f"{place}: unknown setting '{section}.{key}'. {suggest(key, _FIELDS[section])}")
    own = section in ("engine", "model", "megatron")
    (getattr(recipe, section) if own else recipe.options.setdefault(section, {}))[key] = value
    recipe.places[f"{section}.{key}"] = place


def command_line_recipe(on: Sequence[str], off: Sequence[str], settings: Sequence[str], flags: Sequence[str]) -> Recipe:
    """From the values of `--patch`, `--no-patch` and `--set`, and the words that are left for Megatron."""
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
