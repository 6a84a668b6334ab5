"""A checkpoint folder: which checkpoint is its latest, whether that is whole, and the manifest that it carries."""

import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from yunmo_megatron.config.files import replace_text
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry.manifest import MANIFEST_FORMAT

MANIFEST, TRACKER, STATE_TRACKER = ("yunmo_manifest.json", "latest_checkpointed_iteration.txt", "latest_train_state.pt")
SAVING = ".yunmo_saving"
"""Stands in a checkpoint's folder from the start of its save until its manifest does."""


def checkpoint_path(folder: Path, step: int | str) -> Path:
    return folder / ("release" if step == "release" else f"iter_{step:07d}")


def step_of(checkpoint: Path) -> int:
    return int(checkpoint.name.removeprefix("iter_")) if checkpoint.name != "release" else 0


def latest_checkpoint(folder: Path) -> Path | None:
    """None only if no save in the folder was ever completed."""
    if folder.exists() and not folder.is_dir():
        raise ConfigError(f"{folder} is a file. Checkpoints need a folder.")
    if (folder / TRACKER).exists():
        text = (folder / TRACKER).read_text(errors="replace").strip()
        if not re.fullmatch(r"[0-9]{1,18}|release", text):
            raise ConfigError(f"{folder / TRACKER} is corrupt: it holds {text[:40]!r}, not a step. {_repair(folder)}")
        checkpoint = checkpoint_path(folder, text if text == "release" else int(text))
        if not checkpoint.is_dir():
            raise ConfigError(f"{folder / TRACKER} names {checkpoint.name}, which is missing. {_repair(folder)}")
        return checkpoint
    if complete := _complete(folder):  # the first save was cut off just before its tracker
        return complete[-1]
    foreign = [
        path for path in folder.glob("iter_*") if (path / "metadata.json").exists() and not (path / SAVING).exists()
    ]
    if foreign or (folder / STATE_TRACKER).exists():
        raise ConfigError(f"{folder} has had checkpoints, but has no {TRACKER}. {_repair(folder)}")
    return None


def _complete(folder: Path) -> list[Path]:
    return sorted(path.parent for path in folder.glob(f"iter_[0-9]*/{MANIFEST}"))


def _repair(folder: Path, damaged: Path | None = None) -> str:
    steps = [step_of(path) for path in _complete(folder) if path != damaged]
    example = f" (`echo {steps[-1]} > {folder / TRACKER}`)" if steps else ""
    return f"Write the step of a whole checkpoint into the tracker{example}, or use another folder."


def damage_error(checkpoint: Path, problem: str) -> ConfigError:
    return ConfigError(f"Checkpoint {checkpoint} is corrupt: {problem}. {_repair(checkpoint.parent, checkpoint)}")


def read_manifest(checkpoint: Path) -> dict[str, Any] | None:
    """None for a stock Megatron checkpoint. Checks that each file is there, at its size."""
    if not (checkpoint / MANIFEST).exists():
        if (checkpoint / SAVING).exists() or not any(checkpoint.iterdir()):
            raise damage_error(checkpoint, "its save was never completed")
        return None
    try:
        manifest = json.loads((checkpoint / MANIFEST).read_bytes())
        if manifest["format"] != MANIFEST_FORMAT:
            raise ConfigError(
                f"{checkpoint} has the manifest format {manifest['format']}, and this release reads "
                f"{MANIFEST_FORMAT}. Upgrade yunmo_megatron."
            )
        sizes = {name: entry["bytes"] for name, entry in manifest["files"].items()}
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damage_error(checkpoint, f"{MANIFEST} cannot be read") from None
    for name, size in sizes.items():
        if not (checkpoint / name).is_file():
            raise damage_error(checkpoint, f"{name} is missing")
        if (actual := (checkpoint / name).stat().st_size) != size:
            raise damage_error(checkpoint, f"{name} has {actual} bytes, not {size}")
    return manifest


def checksums(checkpoint: Path, names: Iterable[str]) -> dict[str, int]:
    """CRC-32 of each file, which is also flushed to disk."""
    sums = {}
    for name in names:
        with (checkpoint / name).open("rb") as file:
            sums[name] = 0
            while block := file.read(1 << 24):
                sums[name] = zlib.crc32(block, sums[name])
            if os.access(checkpoint / name, os.W_OK):
                os.fsync(file.fileno())
    return sums


def check_sums(checkpoint: Path, manifest: Mapping[str, Any], sums: Mapping[str, int]) -> None:
    for name, value in sums.items():
        if value != manifest["files"][name]["crc32"]:
            raise damage_error(checkpoint, f"{name} does not match its checksum")


def data_files(checkpoint: Path) -> list[str]:
    files = (path for path in checkpoint.rglob("*") if path.is_file() and path.name not in (MANIFEST, SAVING))
    return sorted(str(path.relative_to(checkpoint)) for path in files)


def write_manifest(checkpoint: Path, manifest: Mapping[str, Any], known_sums: Mapping[str, int] | None = None) -> None:
    """The last step of a save: a folder with a manifest is complete."""
    names = data_files(checkpoint)
    sums = {**(known_sums or {}), **checksums(checkpoint, (name for name in names if name not in (known_sums or {})))}
    files = {name: {"bytes": (checkpoint / name).stat().st_size, "crc32": sums[name]} for name in names}
    replace_text(checkpoint / MANIFEST, json.dumps({**manifest, "files": files}, indent=1) + "\n")
    (checkpoint / SAVING).unlink(missing_ok=True)
