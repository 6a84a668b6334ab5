"""Every released name, parameter, flag, option, recipe and module path still works.

In the fixture a parameter that ends in "=" has a default.
"""

import importlib
import inspect
import json
import pkgutil
from pathlib import Path

import pytest

from tests.ranks import in_a_process
from yunmo_megatron.cli import main
from yunmo_megatron.config.recipe import built_in_recipes
from yunmo_megatron.moved import MOVED_MODULES

RELEASED = json.loads((Path(__file__).parent / "fixtures/released-api.json").read_text())


def broken_parameters(released, target):
    """A released call works if its parameters keep their order and defaults, and every new one has a default."""
    now = [own for own in inspect.signature(target).parameters.values() if own.kind not in (2, 4)]  # not * or **
    names = [name.rstrip("=") for name in released]
    optional = {own.name for own in now if own.default is not own.empty}
    by_position = [own.name for own in now if own.kind != own.KEYWORD_ONLY]
    kept = [name for name in names if name in by_position]
    variadic = set(inspect.signature(target).parameters) - {own.name for own in now}
    return [
        *(f"lost {name}" for name in names if name not in {own.name for own in now} | variadic),
        *(f"{name} lost its default" for name in released if name.endswith("=") and name[:-1] not in optional),
        *(f"requires {own.name}" for own in now if own.name not in {*names, *optional}),
        *(["reordered"] if by_position[: len(kept)] != kept else []),
    ]


def broken_names():
    broken = {}
    for name, parameters in RELEASED["names"].items():
        package, _, attribute = name.partition(":")
        target = pkgutil.resolve_name(name)
        problems = broken_parameters(parameters, target) if parameters else []
        if attribute.split(".")[0] not in importlib.import_module(package).__all__:
            problems.append("not exported")
        if problems:
            broken[name] = problems
    return broken


def test_names_and_parameters():
    assert broken_names() == {}


@pytest.mark.parametrize(
    ("target", "problem"),
    [
        (lambda b=1: None, "lost a"),
        (lambda a, b: None, "b= lost its default"),
        (lambda a, b=1, *, c: None, "requires c"),
        (lambda a, c=1, b=1: None, "reordered"),
    ],
)
def test_a_break_would_be_seen(target, problem):
    assert broken_parameters(["a", "b="], target) == [problem]


def import_every_module():
    """The modules that build on Megatron's classes need the default patches, as they did when released."""
    import yunmo_megatron

    with yunmo_megatron.apply():
        modules = {name: importlib.import_module(name) for name in RELEASED["modules"] if "__main__" not in name}
        return {name: module.__name__ for name, module in modules.items() if module.__name__ != name}


def test_module_paths():
    assert in_a_process(import_every_module) == MOVED_MODULES


@pytest.mark.parametrize("command", RELEASED["commands"])
def test_commands_and_flags(capsys, command):
    with pytest.raises(SystemExit, match=r"^0$"):
        main([command, "--help"])
    words = capsys.readouterr().out.replace("[", " ").replace("]", " ").replace(",", " ").split()
    assert {command, *RELEASED["commands"][command]} <= set(words)


def test_patches_options_and_recipes(capsys):
    main(["patches", "--json"])
    options = {row["name"]: set(row["options"]) for row in json.loads(capsys.readouterr().out)}
    assert all(set(released) <= options[name] for name, released in RELEASED["patches"].items())
    assert set(RELEASED["recipes"]) <= set(built_in_recipes())
