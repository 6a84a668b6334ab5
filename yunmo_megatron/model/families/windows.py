"""Sliding-window attention. transformers' window counts the token itself, and Megatron's only those before it."""

import re
from collections.abc import Sequence
from typing import Any

from yunmo_megatron.model.families.decoder import per_layer_flag
from yunmo_megatron.model.families.family import FlagReader, refuse_import
from yunmo_megatron.model.geometry import per_layer_values


def window_flags(window: int | None, slides: Sequence[bool]) -> dict[str, Any]:
    """`window` is the config's `sliding_window`, and `slides` says of each layer whether it has that window."""
    if not any(slides):
        return {}
    if not window or window < 1:
        refuse_import(f"sliding-window layers with sliding_window={window}")
    return {"window-size": f"{window - 1},0", "window-attn-skip-freq": not all(slides) and per_layer_flag(slides)}


def windows_of(flags: FlagReader) -> tuple[int | None, list[bool]]:
    """The inverse of `window_flags`."""
    count, skips = flags["num-layers"], flags["window-attn-skip-freq"]
    before, after = map(int, re.findall(r"-?\d+", str(flags["window-size"] or "-1,0")))
    if after != 0:
        flags.refuse(f"--window-size {flags['window-size']}, whose second number is not 0")
    skips = [1] * count if skips is None else per_layer_values(skips)
    slides = [before >= 0 and bool(skips[i] if isinstance(skips, list) else (i + 1) % skips) for i in range(count)]
    return before + 1 if any(slides) else None, slides


def uniform_window(flags: FlagReader) -> int | None:
    """The `sliding_window` of a family in which all layers have it, or none."""
    window, slides = windows_of(flags)
    if window and not all(slides):
        flags.refuse("--window-attn-skip-freq: a sliding window in some layers only")
    return window
