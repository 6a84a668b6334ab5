"""The engine config, recipes and command-line overrides. Imports neither torch nor Megatron."""

from yunmo_megatron.config.engine import TRAINING_ENGINE_CONFIG_FIELDS, TrainingEngineConfig
from yunmo_megatron.config.model import ModelGeometry

__all__ = ["TRAINING_ENGINE_CONFIG_FIELDS", "ModelGeometry", "TrainingEngineConfig"]
