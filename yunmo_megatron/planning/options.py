"""Flags that stand for a patch's options, such as `--lr` for `muonclip.lr`."""

from collections.abc import Mapping
from typing import Any

from yunmo_megatron.config.parsing import parse_scalar
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.flags import Flags, is_megatron_flag, normalize
from yunmo_megatron.registry import Patch


def own_flags(patch: Patch) -> list[str]:
    """Flags that switch the patch on or set its options, and that Megatron does not know."""
    flags = [patch.flag, *(flag for option in patch.options.values() for flag in option.flags)]
    return [flag for flag in flags if flag and not is_megatron_flag(flag)]


def move_flags_to_options(patch: Patch, flags: Flags, given: dict[str, Any], earlier: Mapping[str, Any]) -> None:
    """Take each flag that stands for one of the patch's options out of `flags`, and put its value into `given`.

    Args:
        given: Options set at the same level as `flags`. A flag may not contradict them.
        earlier: Options set at a lower level, such as a recipe. A flag overrides them.
    """
    for name, option in patch.options.items():
        if not any(flag in flags for flag in option.flags):
            continue
        label = f"{patch.name}.{name}"
        current = given.get(name, earlier.get(name, option.default))
        parts = list(option.convert(current, label)) if len(option.flags) > 1 else [current]
        for index, flag in enumerate(option.flags):
            if flag in flags:
                parts[index] = _option_value(flag, flags.pop(flag), option.default)
        value = option.convert(parts if len(parts) > 1 else parts[0], f"--{option.flags[0]} ({label})")
        if name in given and value != option.convert(given[name], label):
            raise ConfigError(f"{label} is {given[name]}, but --{option.flags[0]} says {value}. Drop one.")
        given[name] = value


def _option_value(flag: str, value: object, default: object) -> object:
    if is_megatron_flag(flag):
        value = normalize(flag, value)
        return bool(value) if isinstance(default, bool) else default if value is None else value
    value = value[0] if isinstance(value, list) and len(value) == 1 else value
    return parse_scalar(value) if isinstance(value, str) else value
