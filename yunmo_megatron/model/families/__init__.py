"""The model families that `import-hf` and `export-hf` convert: their table, and the conversions that look them up."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.families.deepseek_v3 import DeepseekV3
from yunmo_megatron.model.families.family import Family, FlagReader
from yunmo_megatron.model.families.kimi_linear import KimiLinear
from yunmo_megatron.model.families.links import Link
from yunmo_megatron.model.families.llama import Llama
from yunmo_megatron.model.families.mistral import Mistral, Mixtral
from yunmo_megatron.model.families.qwen import Qwen2, Qwen3
from yunmo_megatron.model.families.qwen3_5 import Qwen3_5, Qwen3_5Moe
from yunmo_megatron.model.families.qwen3_moe import Qwen3Moe
from yunmo_megatron.model.families.qwen3_next import Qwen3Next

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

__all__ = ["FAMILIES", "Family", "Link", "config_of", "family_of", "links_of", "sections_of"]

FAMILIES: tuple[Family, ...] = (
    Llama(),
    Mistral(),
    Qwen2(),
    Qwen3(),
    Mixtral(),
    Qwen3Moe(),
    DeepseekV3(),
    KimiLinear(),
    Qwen3Next(),
    Qwen3_5(),
    Qwen3_5Moe(),
)
"""From the general to the specific: a run is exported as the last family that matches its flags."""


def family_of(model_type: str) -> Family:
    """The family for a config's `model_type`. Raises `ConfigError` if there is none."""
    for family in FAMILIES:
        if model_type in (family.model_type, *family.other_model_types):
            return family
    known = ", ".join(family.model_type for family in FAMILIES)
    raise ConfigError(f"This model is of the type '{model_type}'. These can be imported: {known}.")


def sections_of(config: PreTrainedConfig) -> tuple[dict[str, Any], dict[str, Any]]:
    """The `megatron` and `model` sections of a recipe that builds the model of a transformers config.

    Raises `ConfigError`, naming the feature, if Megatron cannot build that model.
    """
    family = family_of(config.model_type)
    flags = {flag: value for flag, value in family.to_flags(config).items() if value or type(value) is float}
    return flags, family.to_model_section(config)


def config_of(
    values: Mapping[str, Any], model: Mapping[str, Any], shaping: Collection[str], came_as: str | None = None
) -> dict[str, Any]:
    """The arguments of `AutoConfig.for_model` for the model that a run trained.

    Args:
        values: The value of each of Megatron's flags, by its name without `--`, with the defaults filled in.
        model: The run's `model` section.
        shaping: The flags that bear on what the model computes and that the run changed from their defaults.
        came_as: The `model_type` that the model was imported with. It keeps that if it can: Mistral without a window
            has Llama's flags.

    Raises:
        ConfigError: The family cannot express a flag's value, or does not account for a flag in `shaping`.
    """
    if came_as:
        with suppress(ConfigError):
            return _config_in(family_of(came_as), values, model, shaping)
    return _config_in([family for family in FAMILIES if family.matches(values)][-1], values, model, shaping)


def _config_in(
    family: Family, values: Mapping[str, Any], model: Mapping[str, Any], shaping: Collection[str]
) -> dict[str, Any]:
    flags = FlagReader(values, family.name)
    config = {"model_type": family.model_type, **family.to_config(flags, model)}
    if dropped := sorted(set(shaping) - flags.accounted_for):
        flags.refuse(f"--{dropped[0]}")
    return config


def links_of(config: PreTrainedConfig) -> list[Link]:
    """A link for each tensor of the model of a transformers config."""
    return family_of(config.model_type).links(config)
