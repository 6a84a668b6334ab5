"""The kernel presets file, which maps each Triton kernel's name to its tuned launch configuration."""

import json
from pathlib import Path
from typing import Any

from yunmo_megatron.config.files import cache_directory, replace_text
from yunmo_megatron.errors import ConfigError

PRESETS_FORMAT = "yunmo-kernel-presets-v1"
CONFIG_KEYS = "kwargs", "num_warps", "num_ctas", "num_stages", "maxnreg"
"""The attributes of a `triton.Config` that a preset stores."""


def card_name(capability: tuple[int, int]) -> str:
    """The name that GPUs of one compute capability share presets under: `(9, 0)`, the H100 and H200, is `sm90`."""
    return "sm{}{}".format(*capability)


def tuned_presets_path(card: str) -> Path:
    """Where `yunmo tune` writes by default, for a `card_name`."""
    return cache_directory() / "presets" / f"{card}.json"


def read_presets(path: Path) -> dict[str, Any]:
    """Each kernel's `CONFIG_KEYS` and their values, by the kernel's name."""
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != PRESETS_FORMAT:
            raise ValueError(f"its format is {content['format']}, and this release reads {PRESETS_FORMAT}")
        return {name: {key: config[key] for key in CONFIG_KEYS} for name, config in content["kernels"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"Cannot read kernel presets from {path}: {error!r}. `yunmo tune` writes them again."
        ) from None


def write_presets(path: Path, kernels: dict[str, Any], tuned_on: str) -> None:
    """Write a presets file atomically, with a line for each kernel.

    Args:
        path: The file.
        kernels: As `read_presets` returns them.
        tuned_on: A description of where they were tuned, for whoever reads the file.
    """
    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(kernels[name])}" for name in sorted(kernels))
    head = f'  "format": "{PRESETS_FORMAT}",\n  "tuned_on": {json.dumps(tuned_on)},\n'
    replace_text(path, f'{{\n{head}  "kernels": {{\n{lines}\n  }}\n}}\n')
