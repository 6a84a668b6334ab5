"""Named, checked patches for an unmodified megatron-core. Importing this package patches nothing."""

import sys

from yunmo_megatron.api import apply
from yunmo_megatron.config.engine import TRAINING_ENGINE_CONFIG_FIELDS, TrainingEngineConfig
from yunmo_megatron.description import Options, Run
from yunmo_megatron.errors import ConfigError, DriftError, PatchError, RankMismatchError, YunmoError
from yunmo_megatron.moved import MovedModuleFinder
from yunmo_megatron.registry import Changes, Handle, Option, Patch, Settings

__all__ = [
    "TRAINING_ENGINE_CONFIG_FIELDS",
    "Changes",
    "ConfigError",
    "DriftError",
    "Handle",
    "Option",
    "Options",
    "Patch",
    "PatchError",
    "RankMismatchError",
    "Run",
    "Settings",
    "TrainingEngineConfig",
    "YunmoError",
    "apply",
]

sys.meta_path.insert(0, MovedModuleFinder())
