"""Finding the kernel presets for this card, and fitting one to a call."""

from importlib import resources
from pathlib import Path
from typing import Any

import triton

from yunmo_megatron.config.presets import card_name, read_presets, tuned_presets_path


def find_presets(file: str) -> tuple[str, dict[str, Any]]:
    """A line for the start-up table, and each kernel's settings. Tuned ones lie over those shipped."""
    card = card_name()
    shipped = Path(str(resources.files("yunmo_patches") / "presets" / f"{card}.json"))
    sources = [path for path in (shipped, tuned_presets_path(card)) if path.exists()] + [Path(file)] * bool(
        file
    )
    if not sources:
        return f"none for {card}: FLA autotunes, which takes minutes; `yunmo tune` keeps the result", {}
    kernels = {name: config for path in sources for name, config in read_presets(path).items()}
    return f"shipped for {card}" if sources == [shipped] else f"from {sources[-1]}", kernels


def usable_preset(autotuner: Any, preset: dict[str, Any] | None, arguments: dict[str, Any]) -> Any:
    """The preset as a `triton.Config`; None if there is none, or the kernel rules it out for these arguments."""
    if preset is None or preset["kwargs"].keys() != autotuner.configs[0].kwargs.keys():
        return None
    config = triton.Config(**preset)
    prune = autotuner.early_config_prune
    return (
        config
        if prune is None or config in prune([*autotuner.configs, config], autotuner.nargs, **arguments)
        else None
    )
