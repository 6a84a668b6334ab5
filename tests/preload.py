"""Imported once by the process from which test ranks are forked: importing Megatron takes many seconds."""

import argparse
import functools
import gc
import importlib
import inspect
import os
import pkgutil
import sys
import warnings
from importlib import metadata

import torch
import yaml

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a fork cannot use CUDA; ranks on the GPU have another parent
torch.set_num_threads(1)
# Megatron takes its flags' help from the source of its config classes, and finding a class parses its whole file.
_find, _find_once = inspect.getsource, functools.cache(inspect.getsource)
inspect.getsource = lambda thing: (_find_once if isinstance(thing, type) else _find)(thing)
# Each of these reads the metadata of many installed packages. A test that installs one changes `sys.path`.
_version, _entry_points = metadata.version, metadata.entry_points
_once_for_path = functools.cache(lambda function, path, *args, **kwargs: function(*args, **kwargs))
metadata.version = lambda name: _once_for_path(_version, tuple(sys.path), name)
metadata.entry_points = lambda **filters: _once_for_path(_entry_points, tuple(sys.path), **filters)


def _is_run_config(stream):
    return "run_config.yaml" in str(getattr(stream, "name", ""))


def _load_yaml(stream):
    """A checkpoint's run config has a thousand lines, for which PyYAML takes ten times as long without libyaml."""
    return yaml.load(stream, yaml.CSafeLoader if _is_run_config(stream) else yaml.SafeLoader)


def _dump_yaml(data, stream=None, **options):
    tables = {name: getattr(yaml.SafeDumper, name) for name in ("yaml_representers", "yaml_multi_representers")}
    dumper = type("Dumper", (yaml.CSafeDumper,), tables) if _is_run_config(stream) else yaml.SafeDumper
    return yaml.dump(data, stream, dumper, **options)


if yaml.__with_libyaml__:
    yaml.safe_load, yaml.safe_dump = _load_yaml, _dump_yaml

with warnings.catch_warnings(record=True):
    import megatron.training.training

    from yunmo_megatron.registry import Catalog, check
    from yunmo_megatron.registry.install import prepare
    from yunmo_megatron.training import hooks

    for patch in (*Catalog.installed(), *hooks.PATCHES):
        check(patch)  # imports every target
    prepare(sorted([*(p for p in Catalog.installed() if p.default), *hooks.PATCHES], key=lambda p: (p.order, p.name)))
    for package in ("yunmo_patches.mcore", "yunmo_megatron.training", "yunmo_megatron.cli"):
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    for name in ("tokenizers.text.libraries", "datasets.helpers", "optimizer.layer_sharded_muon"):
        importlib.import_module(f"megatron.core.{name}")
    importlib.import_module("tests.runs")
    megatron.training.arguments.add_megatron_arguments(argparse.ArgumentParser())
gc.freeze()  # a collection in a fork would copy every page
