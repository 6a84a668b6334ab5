"""What a model family provides, and how it refuses a feature that the other side cannot express."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.families.links import Link

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


class Family(ABC):
    """The mapping between one transformers architecture and Megatron, in both directions.

    Flags are named without their leading `--`, as in a recipe.
    """

    model_type: ClassVar[str]
    """The `model_type` in its `config.json`."""
    other_model_types: ClassVar[tuple[str, ...]] = ()
    """Those under which the same architecture is published with code of its own."""
    name: ClassVar[str]
    """What messages call it."""
    carried_fields: ClassVar[tuple[str, ...]] = "attention_dropout", "initializer_range"
    """Fields that no flag of the model decides. They go out as they came in."""

    @abstractmethod
    def to_flags(self, config: PreTrainedConfig) -> dict[str, Any]:
        """Megatron's flags for this config. A flag whose value is False, None or the integer 0 is left at its default.

        Call `refuse_import` for a field that Megatron cannot honour.
        """

    def to_model_section(self, config: PreTrainedConfig) -> dict[str, Any]:
        """The recipe's `model` section for this config: the geometry for which Megatron has no flag."""
        return {}

    @abstractmethod
    def matches(self, values: Mapping[str, Any]) -> bool:
        """Whether a run with these flag values has the features that set this family apart from earlier ones."""

    @abstractmethod
    def to_config(self, flags: FlagReader, model: Mapping[str, Any]) -> dict[str, Any]:
        """The fields of the transformers config, apart from `model_type`.

        Args:
            flags: The run's flags. One that changes the model and is not read here stops the export.
            model: The run's `model` section.
        """

    def other_spellings(self, config: PreTrainedConfig) -> dict[str, Any]:
        """Keys to add to `config.json`, where transformers 4 or vLLM reads a field under another name."""
        return {}

    @abstractmethod
    def links(self, config: PreTrainedConfig) -> list[Link]:
        """A link for each tensor of the model, in the order in which they are written."""

    def fused_tensors(self, config: PreTrainedConfig) -> list[Link]:
        """The stored tensors whose rows go to several of Megatron's, or change their order.

        Here a link's `key` is the name in the files, and its `names` are those that `links` uses for the parts.
        """
        return []

    def text_fields(self, content: Mapping[str, Any]) -> dict[str, Any]:
        """From the contents of `config.json`, the fields of the language model."""
        return dict(content)

    def canonical_name(self, stored_name: str) -> str:
        """The name that `links` uses for a tensor of a safetensors file, where files differ in how they name it."""
        return stored_name

    def is_of_prediction_head(self, config: PreTrainedConfig, name: str) -> bool:
        """Whether a stored tensor belongs to a head for multi-token prediction, which an import leaves out."""
        return name.startswith("mtp.")

    def is_of_vision_tower(self, name: str) -> bool:
        """Whether a stored tensor belongs to an encoder of images, which an import leaves out."""
        return False


class FlagReader:
    """A run's flags during export. It records which were read, so that none is dropped silently.

    Args:
        values: The value of each of Megatron's flags, with the defaults filled in.
        family_name: The family that is being exported, for messages.
    """

    def __init__(self, values: Mapping[str, Any], family_name: str) -> None:
        self._values, self._family_name = values, family_name
        self.accounted_for: set[str] = set()

    def __getitem__(self, flag: str) -> Any:
        self.accept(flag)
        return self._values.get(flag)

    def accept(self, *flags: str) -> None:
        """Account for flags that need no field in the config, whatever their values."""
        self.accounted_for.update(flags)

    def require(self, flag: str, *allowed: object) -> None:
        """Refuse the export unless `flag` has one of the `allowed` values."""
        if self[flag] not in allowed:
            self.refuse(f"a model without --{flag}" if allowed == (True,) else f"--{flag} {self[flag]}")

    def refuse(self, feature: str) -> NoReturn:
        """Stop the export, naming the `feature` that the family lacks."""
        raise ConfigError(
            f"This model cannot be exported: the nearest family, {self._family_name}, cannot express {feature}."
        )


def refuse_import(feature: str, remedy: str = "") -> NoReturn:
    """Stop the import, naming the `feature` that has no equivalent in Megatron."""
    raise ConfigError(f"This model cannot be imported: Megatron's flags cannot express {feature}. {remedy}".strip())


def require_fields(config: PreTrainedConfig, fixed: Mapping[str, object]) -> None:
    """Stop the import if the config has one of these fields with another value."""
    for field, value in fixed.items():
        if getattr(config, field, value) != value:
            refuse_import(f"{field}={getattr(config, field)}")
