"""The commands `yunmo patches`, `explain` and `doctor`."""

import json
import platform
import warnings
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

from rich.table import Table

from yunmo_megatron.api import apply
from yunmo_megatron.cli.upstream import missing_upstream_names
from yunmo_megatron.config import TrainingEngineConfig
from yunmo_megatron.registry import Catalog, Patch, check
from yunmo_megatron.registry.install import slot_of
from yunmo_megatron.registry.manifest import PACKAGES, package_versions
from yunmo_megatron.registry.optional import hide_broken
from yunmo_megatron.registry.rewrite import source_diff
from yunmo_megatron.training import hooks
from yunmo_megatron.training.display import make_console


def on_when(patch: Patch) -> str:
    if patch.default:
        return "a GPU is visible" if patch.device == "cuda" else "by default"
    if patch.enabled_by and patch.engine_off:
        switch = f"engine.{patch.switch}"
        return f"{switch} (the default)" if patch.enabled_by(TrainingEngineConfig()) else f"named, or {switch} > 0"
    if patch.flag:
        return f"named, or --{patch.flag}"
    return "named, or no GPU is visible and the recipe allows it" if patch.device == "cpu" else "named"


def describe(patch: Patch) -> dict[str, Any]:
    return {
        "name": patch.name,
        "summary": patch.summary,
        "on_when": on_when(patch),
        "requires": list(patch.requires),
        "conflicts": list(patch.conflicts),
        "order": patch.order,
        "supports": dict(patch.supports),
        "options": {name: {"default": o.default, "summary": o.summary} for name, o in patch.options.items()},
        "changes": patch.change_names,
    }


def patches(args: Namespace) -> None:
    catalog = Catalog.installed()
    broken = [
        {"name": name, "summary": f"Does not load: {why}", "on_when": "never"} for name, why in catalog.broken.items()
    ]
    rows = [*map(describe, catalog), *broken]
    if args.json:
        print(json.dumps(rows, indent=1))
        return
    table = Table("patch", "on when", "job")
    table.columns[0].no_wrap = True
    for row in rows:
        table.add_row(row["name"], row["on_when"], row["summary"])
    make_console().print(table)


def explain(args: Namespace) -> int:
    patch = Catalog.installed()[args.name]
    print(f"{patch.name}: {patch.summary}\n\nOn when: {on_when(patch)}\nOrder: {patch.order}")
    engine = {**patch.engine_defaults, **patch.engine_requires}
    for title, items in (
        ("Requires", patch.requires),
        ("Conflicts with", patch.conflicts),
        ("Refuses", [f"--{flag}" for flag in patch.refuses]),
        ("Supports", [package + specifier for package, specifier in patch.supports.items()]),
        ("Engine fields, where unset", [f"{key}={value}" for key, value in engine.items()]),
    ):
        if items:
            print(f"{title}: {', '.join(items)}")
    print("\nOptions:" if patch.options else "\nNo options.")
    for name, option in patch.options.items():
        choices = f" One of {', '.join(option.choices)}." if option.choices else ""
        flags = f" Also {' and '.join(f'--{flag}' for flag in option.flags)}." if option.flags else ""
        print(f"  {name} = {json.dumps(option.default)}\n      {option.summary}.{choices}{flags}")
    print(f"\nChanges (--no-patch {patch.name}.NAME leaves one out):")
    for alias in patch.aliases:
        print(f"  alias    {alias.change_name}: {alias.name} -> {alias.source}")
    for setup in patch.setups:
        print(f"  setup    {setup.__name__}")
    for change in patch.changes:
        print(f"  {change.kind:8} {'' if change.kind == 'use' else f'{change.name}: '}{change.target}", flush=True)
    rewrites = [change for change in patch.changes if change.kind == "rewrite"]
    if not rewrites:
        return 0
    with _quiet_imports():
        problems = check(patch)
    for change in rewrites if not problems else []:
        print(f"\n{change.target}\n{source_diff(*slot_of(change).source, change)}")
    for problem in problems:
        print(f"\nDoes not fit what is installed: {problem}")
    return 1 if problems else 0


def doctor(args: Namespace) -> int:
    catalog, versions = Catalog.installed(), package_versions()
    print(f"Python {platform.python_version()}")
    for package in PACKAGES:
        print(f"{package} {versions.get(package, 'not installed')}")
    with _quiet_imports():
        import torch

        for index in range(torch.cuda.device_count()):
            card = torch.cuda.get_device_properties(index)
            print(f"GPU {index}: {card.name}, {card.total_memory / 2**30:.0f} GiB, sm{card.major}{card.minor}")
        print("" if torch.cuda.device_count() else "No GPU is visible; the tiny recipes run on CPU.\n", flush=True)
        for warning in hide_broken(module for patch in catalog for module in patch.optional_imports):
            print(warning)
        problems = {patch.name: check(patch) for patch in (*catalog, *hooks.PATCHES)}
        with apply("compat", defaults=False) if not problems["compat"] else nullcontext():
            problems["imports"] = missing_upstream_names()
    problems |= {name: [f"does not load: {reason}"] for name, reason in catalog.broken.items()}
    for name, found in problems.items():
        print(f"{name}: {'FAILS' if found else 'ok'}", *(f"  - {problem}" for problem in found), sep="\n")
    return 1 if any(problems.values()) else 0


@contextmanager
def _quiet_imports() -> Iterator[None]:
    """Megatron and FLA warn at length about each optional package that is missing."""
    import logging

    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(record=True):
            yield
    finally:
        logging.disable(logging.NOTSET)
