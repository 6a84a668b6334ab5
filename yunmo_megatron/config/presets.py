"""The file that holds tuned kernel settings: for each kernel's name, Triton's launch configuration."""

import json
from pathlib import Path
from typing import Any

from yunmo_megatron.config.files import cache_directory, replace_text
from yunmo_megatron.errors import ConfigError

PRESETS_FORMAT = "yunmo-kernel-presets-v1"
CONFIG_KEYS = "kwargs", "num_warps", "num_ctas", "num_stages", "maxnreg"


def card_name(capability: tuple[int, int]) -> str:
    """Cards of one architecture share presets: `sm90` is the H100 and the H200."""
    return "sm{}{}".format(*capability)


def tuned_presets_path(card: str) -> Path:
    return cache_directory() / "presets" / f"{card}.json"


def read_presets(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_bytes())
        if content["format"] != PRESETS_FORMAT:
            raise ValueError(f"its format is {content['format']}, and this release reads {PRESETS_FORMAT}")
        return {name: {key: own[key] for key in CONFIG_KEYS} for name, own in content["kernels"].items()}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ConfigError(
            f"Cannot read kernel presets from {path}: {error!r}. `yunmo tune` writes them anew."
        ) from None


def write_presets(path: Path, kernels: dict[str, Any], tuned_on: str) -> None:
    lines = ",\n".join(f"    {json.dumps(name)}: {json.dumps(kernels[name])}" for name in sorted(kernels))
    head = f'  "format": "{PRESETS_FORMAT}",\n  "tuned_on": {json.dumps(tuned_on)},\n'
    replace_text(path, f'{{\n{head}  "kernels": {{\n{lines}\n  }}\n}}\n')
