"""The datasets that Megatron's data flags name, directly or through a blend file."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yunmo_megatron.errors import ConfigError

SHARED = "shared"
"""The key for a blend that `--split` divides among training, validation and test."""
_SPLITS = "train", "valid", "test"


def blends(flags: Mapping[str, Any]) -> dict[str, list[Path]]:
    """The local datasets' prefixes, under `SHARED` or under "train", "valid" and "test"; only those that are given."""
    return {name: _prefixes(source, words) for name, (source, words) in _sources(flags).items()}


def training_blend_file(flags: Mapping[str, Any]) -> tuple[Path, list[float | str]] | None:
    """The file that lists the training data, if one does, and the weights and prefixes that it has for training."""
    sources = _sources(flags)
    source, words = sources.get("train", sources.get(SHARED, ("--", [])))
    return None if source.startswith("--") else (Path(source), [_weight(word) or str(word).strip() for word in words])


def _sources(flags: Mapping[str, Any]) -> dict[str, tuple[str, Any]]:
    """For each blend that is given: its flag or its file, and its words."""
    sources = {SHARED: ("--data-path", flags.get("data-path"))}
    sources |= {split: (f"--{split}-data-path", flags.get(f"{split}-data-path")) for split in _SPLITS}
    if path := _local(flags.get("data-args-path")):
        sources[SHARED] = path, _read(path).split()
    if path := _local(flags.get("per-split-data-args-path")):
        try:
            content = json.loads(_read(path))
            lists = {split: content[split] for split in _SPLITS}
            sources |= {split: (path, own.split() if isinstance(own, str) else own) for split, own in lists.items()}
        except (json.JSONDecodeError, KeyError, TypeError) as error:
            raise ConfigError(
                f"{path} must be a JSON object with a blend, or null, for each of train, valid and test: {error!r}."
            ) from None
    return {name: (source, words) for name, (source, words) in sources.items() if words is not None}


def prefixes(flags: Mapping[str, Any]) -> list[Path]:
    return list(dict.fromkeys(prefix for blend in blends(flags).values() for prefix in blend))


def _prefixes(source: str, words: Sequence[object]) -> list[Path]:
    """As Megatron reads a blend: prefixes alone, or each after its weight."""
    if not isinstance(words, list) or not words:
        raise ConfigError(f"{source} needs a dataset's prefix.")
    words = [str(word).strip() for word in words]
    if joined := [word for word in words if _is_several(word)]:
        raise ConfigError(
            f"{source} has '{joined[0]:.80}' as one word. Give each weight and prefix as a word of its own: without "
            "quotes on a command line, and as a list in a recipe."
        )
    weights = [_weight(word) for word in words[::2]]
    if len(words) % 2 == 0 and None not in weights:
        if not all(weight is not None and 0 < weight < math.inf for weight in weights):
            raise ConfigError(f"The weights in {source} must be positive. To leave a dataset out, remove it.")
        words = words[1::2]
    elif stray := [word for word in words if _weight(word) is not None and not Path(f"{word}.idx").exists()]:
        raise ConfigError(f"{source} has the weight {stray[0]}. Put a weight before every dataset, or before none.")
    return [Path(word) for word in words if _local(word)]


def _is_several(word: str) -> bool:
    """Whether it is a whole blend, and not a prefix that has a space or a comma in it."""
    parts = word.replace(",", " ").split()
    starts_a_blend = len(parts) > 1 and (_weight(parts[0]) is not None or Path(f"{parts[0]}.idx").exists())
    return starts_a_blend and not os.path.exists(f"{word}.idx")  # Path.exists raises on a name that is too long


def _weight(word: str) -> float | None:
    try:
        return float(word)
    except ValueError:
        return None


def _local(path: str | None) -> str | None:
    """Only Megatron can open a path in an object store."""
    return path if path and "://" not in path else None


def _read(path: str) -> str:
    try:
        text = Path(path).read_text()
    except (OSError, UnicodeDecodeError) as error:
        raise ConfigError(f"Cannot read the blend file {path}: {error}. It must be UTF-8 text.") from None
    if text.startswith("\ufeff"):
        raise ConfigError(f"{path} starts with a byte-order mark, which Megatron would misread. Save it without one.")
    return text
