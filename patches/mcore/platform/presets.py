"""Finding the kernel presets for this card, and fitting one to a call."""

import math
from importlib import resources
from pathlib import Path
from typing import Any

import torch
from triton import Config

from yunmo_megatron.config.presets import card_name, read_presets, tuned_presets_path


def find_presets(file: str) -> tuple[str, dict[str, Any]]:
    """A line for the start-up table, and each kernel's settings. Tuned ones lie over those shipped."""
    card = card_name(torch.cuda.get_device_capability())
    shipped = Path(str(resources.files("yunmo_patches") / "presets" / f"{card}.json"))
    sources = [path for path in (shipped, tuned_presets_path(card)) if path.exists()] + [Path(file)] * bool(file)
    if not sources:
        return f"none for {card}: FLA autotunes, which takes minutes; `yunmo tune` keeps the result", {}
    kernels = {name: config for path in sources for name, config in read_presets(path).items()}
    return f"shipped for {card}" if sources == [shipped] else f"from {sources[-1]}", kernels


def nearest_config(preset: dict[str, Any] | None, offered: list[Config]) -> Config | None:
    """The `triton.Config` most like the preset, or None. FLA withholds some that a card or a shape computes wrongly."""
    if preset is None or preset["kwargs"].keys() != offered[0].kwargs.keys():
        return None
    wanted = preset["kwargs"] | {key: preset[key] for key in ("num_warps", "num_stages")}

    def distance(config: Config) -> tuple[float, bool]:
        values = config.all_kwargs()
        gaps = (
            abs(math.log1p(values[key]) - math.log1p(value)) for key, value in wanted.items() if values[key] != value
        )
        return sum(gaps), config.maxnreg != preset["maxnreg"]

    return min(offered, key=distance)
