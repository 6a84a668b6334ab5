"""`import-hf --set-config`: changes to a model's config, each of which takes effect or is refused."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from yunmo_megatron.errors import ConfigError, suggest

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_ROPE_NUMBERS, _ROPE_TABLES = ("rope_theta", "partial_rotary_factor"), ("rope_scaling", "rope_parameters")
_ROPE_FIELDS = *_ROPE_NUMBERS, *_ROPE_TABLES
_OPTIONAL_FIELDS = "head_dim", "quantization_config"
"""Read where a file has them, though a family's config may not declare them."""
_HIDDEN_BY = {
    **dict.fromkeys(("use_sliding_window", "max_window_layers", "full_attention_interval"), "layer_types"),
    "first_k_dense_replace": "mlp_layer_types",
}
"""transformers works out a list of the layers' kinds from these fields, unless the file has that list."""


def with_changes(content: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `config.json` after `changes`.

    A file may spell its rotary embedding as transformers 4 does, as 5 does, or both. transformers would let one
    spelling hide a change to the other, or forget the base when the scaling changes, so they are merged first.
    """
    if changes.keys().isdisjoint(_ROPE_FIELDS):
        return {**content, **changes}
    tables = [content.get(name) or {} for name in _ROPE_TABLES]
    scaling = next((changes[name] or {} for name in _ROPE_TABLES if name in changes), tables[0] or tables[1])
    numbers = {
        name: source[name]
        for source in (content, *tables[::-1], scaling, changes)
        for name in _ROPE_NUMBERS
        if source.get(name) is not None
    }
    others = {name: value for name, value in {**content, **changes}.items() if name not in _ROPE_FIELDS}
    return others | {"rope_parameters": scaling | numbers}


def check_changes(config: PreTrainedConfig, content: Mapping[str, Any], changes: Mapping[str, Any]) -> None:
    """Raise `ConfigError` unless `config`, made from the file's `content` and `changes`, has taken each of them."""
    defaults = type(config)()
    known = {*content, *defaults.to_dict(), *config.attribute_map, *config.attribute_map.values(), *_ROPE_FIELDS}
    known.update(_OPTIONAL_FIELDS)
    for name, value in changes.items():
        if name not in known:
            raise ConfigError(f"--set-config: a {config.model_type} has no field '{name}'. {suggest(name, known)}")
        if (kinds := _HIDDEN_BY.get(name, "")) not in changes and content.get(kinds) and value != content.get(name):
            raise ConfigError(
                f"--set-config {name} has no effect beside the {kinds} of config.json. Add --set-config {kinds}=null"
            )
        reworked = (
            name in (*_ROPE_FIELDS, "model_type", "dtype", "torch_dtype") or value is None
        )  # None asks for a default
        if not reworked and getattr(config, name, value) != value:
            raise ConfigError(
                f"--set-config {name} has no effect: transformers makes it {getattr(config, name)!r}, because of "
                "another field of config.json. Set that one too."
            )


def check_one_rotary_base(config: PreTrainedConfig, fields: Mapping[str, Any]) -> None:
    """Raise `ConfigError` if `fields` state a base that `config` has not got, as after an edit to one spelling."""
    base = (getattr(config, "rope_parameters", None) or {}).get("rope_theta")
    for source in (fields, *(fields.get(name) or {} for name in _ROPE_TABLES)):
        if base and (stated := source.get("rope_theta")) not in (None, base):
            raise ConfigError(
                f"config.json has the rope_theta {stated}, but its rope_parameters or rope_scaling make transformers "
                f"take {base}. Choose with --set-config rope_theta={stated} or --set-config rope_theta={base}."
            )
