"""Imported once by the process from which test ranks are forked: importing Megatron takes many seconds."""

import gc
import importlib
import os
import pkgutil
import warnings

import torch

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # a fork cannot use CUDA; ranks on the GPU are spawned instead
torch.set_num_threads(1)
with warnings.catch_warnings(record=True):
    import megatron.training.training  # noqa: F401

    from yunmo_megatron.registry import Catalog, check
    from yunmo_megatron.training import hooks

    for patch in (*Catalog.installed(), *hooks.PATCHES):
        check(patch)  # imports every target
    for package in ("yunmo_patches.support", "yunmo_megatron.training", "yunmo_megatron.cli"):
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    importlib.import_module("megatron.core.tokenizers.text.libraries")
gc.freeze()  # a collection in a fork would copy every page
