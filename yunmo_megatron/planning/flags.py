"""Megatron's flags, checked against a table of them, since its own parser takes many seconds to import.

Each line of the table has the columns that `scripts/update_megatron_flags.py` takes from the parser, and those of a
`Review`, which are written by hand. A test holds the former to the installed parser.
"""

import difflib
import functools
import json
from argparse import ArgumentParser, Namespace
from collections.abc import Collection, Mapping
from importlib import metadata
from pathlib import Path
from typing import Any, Literal, TypedDict, cast

from yunmo_megatron.errors import ConfigError, suggest

TABLE = Path(__file__).with_name("megatron_flags.json")
Flags = dict[str, Any]
"""A flag's name to True for a switch, else to its value or list of values."""
BearsOn = Literal["model", "training", "execution", "nothing"]
Status = Literal["works", "needs_te", "no_effect", "refused"]


class Review(TypedDict, total=False):
    """What a flag does under Yunmo, found by reading where Megatron uses it.

    A condition is `name` (that flag is set, and not to its default), `name=value`, or several of these joined by
    `|`, of which one has to hold.
    """

    bears_on: BearsOn
    """The function that the weights compute, how they learn, only how the run executes, or nothing in `yunmo train`."""
    status: Status
    why: str
    """For every status but "works": the reason and the remedy, as whole sentences for a user."""
    except_on_te: bool
    """The status "no_effect" holds on our layers only; on Transformer Engine's the flag works."""
    except_in_script: bool
    """`status` and `only_with` hold for `yunmo train` only; a script under `yunmo run` may well use the flag."""
    requires: list[str]
    """Conditions that all have to hold, or Megatron stops."""
    conflicts: list[str]
    """Conditions on each of which Megatron stops."""
    only_with: list[str]
    """Conditions of which one has to hold, or the flag is idle: it gets a notice, and needs no GPU or package."""
    needs_gpu: bool
    needs_package: str | None
    """The name that Megatron imports."""
    when: dict[str, "Review"]
    """Columns that take the place of the above under a condition, often on the flag's own value. The last wins."""


_HINTS = {
    "patches": "patches are switched on with --patch A,B.",
    "steps": "a run's length is --train-iters.",
    "resume": "a run resumes from the folder that --save names.",
    "yaml-cfg": "--yaml-cfg would replace every other setting. Put the flags in a recipe's megatron section.",
}


def describe_parser(parser: ArgumentParser) -> dict[str, dict[str, Any]]:
    """The columns of the table that come from Megatron's parser."""
    table = {}
    for spelling, action in sorted(parser._option_string_actions.items()):
        entry: dict[str, Any] = {"dest": action.dest, "takes": {None: 1, 0: 0}.get(action.nargs, "many")}  # type: ignore[arg-type]
        if "_" in spelling:
            entry["spelling"] = spelling
        if action.type in (int, float):
            entry["type"] = action.type.__name__
        if action.nargs == 0 and _is_plain(action.const):
            entry["const"] = action.const
        if _is_plain(default := parser.get_default(action.dest)) and default != "==SUPPRESS==":
            entry["default"] = default
        if action.choices and action.type in (None, str) and _is_plain(list(action.choices)):
            entry["choices"] = sorted(action.choices)
        if spelling not in ("-h", "--help"):
            table[spelling[2:].replace("_", "-")] = entry
    return table


@functools.cache
def _stored() -> dict[str, Any]:
    return json.loads(TABLE.read_text())


def is_megatron_flag(flag: str) -> bool:
    return flag in _stored()["flags"]


def review_of(flag: str) -> Review:
    """The reviewed columns of a flag's line; none for a flag that the table lacks."""
    entry = _stored()["flags"].get(flag, {})
    return cast(Review, {column: value for column, value in entry.items() if column in Review.__annotations__})


def normalize(flag: str, value: Any) -> Any:
    """The value in the flag's own type and number; None if the flag is to be left out."""
    if flag in _HINTS:
        raise ConfigError(f"--{flag}: {_HINTS[flag]}")
    entry = _stored()["flags"].get(flag)
    if entry is None:
        if metadata.version("megatron-core") == _stored()["megatron-core"]:
            raise ConfigError(f"Unknown flag --{flag}. {_hint(flag)}")
        return value or None if isinstance(value, bool) else value  # a later Megatron may know it
    if value is None or value is False:
        return None
    if value is True:
        if entry["takes"] == 1:
            raise ConfigError(f"--{flag} needs a value.")
        return True
    if entry["takes"] == 0:
        raise ConfigError(f"--{flag} is a switch and takes no value; in a recipe, true or false. Got {value!r}.")
    values = [_typed(flag, entry, item) for item in (value if isinstance(value, list) else [value])]
    if entry["takes"] == 1 and len(values) != 1:
        raise ConfigError(f"--{flag} takes one value, got {value!r}. Quote it if it is one piece of text.")
    return values[0] if entry["takes"] == 1 else values


def _hint(flag: str) -> str:
    """Among a thousand flags something is always near, so only a slip of a letter or two counts."""
    for near in difflib.get_close_matches(flag, _stored()["flags"], cutoff=0.85):
        edits = [edit for edit in difflib.ndiff(flag, near) if edit[0] != " "]
        if len(edits) <= 3 and ("no" in flag.split("-")) == ("no" in near.split("-")):
            return f"Did you mean '--{near}'?"
    return f"Megatron {_stored()['megatron-core']} has no such flag: check its spelling, or drop it."


def _typed(flag: str, entry: Mapping[str, Any], value: Any) -> Any:
    try:
        if isinstance(value, bool | list | dict | None):
            raise ValueError
        if entry.get("type") == "int":
            if isinstance(value, float) and not value.is_integer():
                raise ValueError
            return int(value)
        value = float(value) if entry.get("type") == "float" else str(value)
    except ValueError:
        wanted = {"int": "a whole number", "float": "a number"}.get(entry.get("type", ""), "text")
        raise ConfigError(f"--{flag} must be {wanted}, got {value!r}.") from None
    if "choices" in entry and value not in entry["choices"]:
        raise ConfigError(f"--{flag} cannot be '{value}'. {suggest(value, entry['choices'])}")
    return value


def default_of(flag: str) -> Any:
    """What leaving the flag out means, in the form of `Flags`."""
    entry = _stored()["flags"].get(flag, {})
    return entry.get("default") if entry.get("takes") else None


def all_values(flags: Mapping[str, Any]) -> Flags:
    return {flag: default_of(flag) for flag in _stored()["flags"]} | dict(flags)


def to_argv(flags: Mapping[str, Any]) -> list[str]:
    words: list[str] = []
    for flag, value in flags.items():
        spelling = _stored()["flags"].get(flag, {}).get("spelling", f"--{flag}")
        values = [] if value is True else value if isinstance(value, list) else [value]
        words += [f"{spelling}={values[0]}"] if len(values) == 1 else [spelling, *map(str, values)]
    return words


def to_namespace(flags: Mapping[str, Any]) -> Namespace:
    """About what Megatron's parser gives, before its validation."""
    table = _stored()["flags"]
    values = {entry["dest"]: entry.get("default") for entry in table.values()}
    for flag, value in flags.items():
        if flag in table:
            values[table[flag]["dest"]] = table[flag].get("const", value) if value is True else value
    return Namespace(**values)


def flags_of_namespace(args: Namespace, typed: Collection[str]) -> Flags:
    """The inverse of `to_namespace`: the flags that were `typed`, and those that a script moved off their defaults."""
    flags: Flags = {}
    for flag, entry in _stored()["flags"].items():
        value = getattr(args, entry["dest"], None)
        moved = _is_plain(value) and value != entry.get("default")
        if entry["takes"] == 0:
            if flag in typed or (moved and value == entry.get("const") and entry["dest"] not in _dests(typed)):
                flags[flag] = True
        elif moved or (flag in typed and value is not None):
            flags[flag] = value if _is_plain(value) else getattr(value, "name", str(value))
    return flags


def untyped_flags(args: Namespace, typed: Collection[str]) -> Flags:
    """The flags that a script moved off their defaults in its own code."""
    taken = _dests(typed)
    return {flag: value for flag, value in flags_of_namespace(args, ()).items() if not _dests([flag]) & taken}


def set_flags(args: Namespace, flags: Mapping[str, Any]) -> None:
    """Change what Megatron's parser gave, as if these flags had been typed; None takes one out."""
    values = vars(to_namespace({flag: value for flag, value in flags.items() if value is not None}))
    vars(args).update({dest: values[dest] for dest in _dests(flags)})


def _dests(flags: Collection[str]) -> set[str]:
    return {_stored()["flags"][flag]["dest"] for flag in flags if is_megatron_flag(flag)}


def _is_plain(value: object) -> bool:
    """Whether JSON holds it as it is."""
    return all(map(_is_plain, value)) if isinstance(value, list) else type(value) in (bool, int, float, str)
