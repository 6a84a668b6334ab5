"""Imported once by the process from which test ranks are forked: importing Megatron takes many seconds."""

import argparse
import functools
import gc
import importlib
import inspect
import os
import pkgutil
import warnings

import torch

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a fork cannot use CUDA; ranks on the GPU have another parent
torch.set_num_threads(1)
# Megatron takes its flags' help from the source of its config classes, and finding a class parses its whole file.
_find, _find_once = inspect.getsource, functools.cache(inspect.getsource)
inspect.getsource = lambda thing: (_find_once if isinstance(thing, type) else _find)(thing)
with warnings.catch_warnings(record=True):
    import megatron.training.training

    from yunmo_megatron.registry import Catalog, check
    from yunmo_megatron.training import hooks

    for patch in (*Catalog.installed(), *hooks.PATCHES):
        check(patch)  # imports every target
    for package in ("yunmo_patches.mcore", "yunmo_megatron.training", "yunmo_megatron.cli"):
        for module in pkgutil.walk_packages(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    importlib.import_module("megatron.core.tokenizers.text.libraries")
    megatron.training.arguments.add_megatron_arguments(argparse.ArgumentParser())
gc.freeze()  # a collection in a fork would copy every page
