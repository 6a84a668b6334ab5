"""A checkpoint folder: which checkpoint is its latest, whether that is whole, and the manifest that it carries."""

import json
import os
import re
import shutil
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict

from yunmo_megatron.config.files import replace_text
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry.manifest import MANIFEST_FORMAT

MANIFEST, TRACKER, STATE_TRACKER = ("yunmo_manifest.json", "latest_checkpointed_iteration.txt", "latest_train_state.pt")
SAVING = ".yunmo_saving"
"""Stands in a checkpoint's folder from the start of its save until its manifest does."""


class FileEntry(TypedDict):
    """What a manifest records of a file."""

    bytes: int
    crc32: int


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
    if complete := complete_checkpoints(folder):  # the first save was cut off just before its tracker
        return complete[-1]
    foreign = [
        path for path in folder.glob("iter_*") if (path / "metadata.json").exists() and not (path / SAVING).exists()
    ]
    if foreign or (folder / STATE_TRACKER).exists():
        raise ConfigError(f"{folder} has had checkpoints, but has no {TRACKER}. {_repair(folder)}")
    return None


def complete_checkpoints(folder: Path) -> list[Path]:
    """Those that have a manifest, oldest first."""
    return _checkpoints_with(folder, MANIFEST)


def unfinished_checkpoints(folder: Path) -> list[Path]:
    return [path for path in _checkpoints_with(folder, SAVING) if not (path / MANIFEST).exists()]


def _checkpoints_with(folder: Path, name: str) -> list[Path]:
    found = (path.parent for path in folder.glob(f"iter_[0-9]*/{name}"))
    return sorted((path for path in found if re.fullmatch(r"iter_[0-9]+", path.name)), key=step_of)


def make_latest(checkpoint: Path) -> None:
    """Point both of Megatron's trackers at a whole checkpoint. Stock overwrites them in place."""
    if (checkpoint / "train_state.pt").exists():
        copy_atomically(checkpoint / "train_state.pt", checkpoint.parent / STATE_TRACKER)
    replace_text(checkpoint.parent / TRACKER, str(step_of(checkpoint)))


def copy_atomically(source: Path, target: Path) -> None:
    shutil.copy(source, f"{target}.tmp")
    os.replace(f"{target}.tmp", target)


def begin_checkpoint(checkpoint: Path) -> None:
    """Give a save an empty folder that is marked as unfinished, and that no tracker names."""
    if (checkpoint / MANIFEST).exists() and latest_checkpoint(checkpoint.parent) == checkpoint:
        # It is written anew, as after --ckpt-step.
        earlier = [path for path in complete_checkpoints(checkpoint.parent) if step_of(path) < step_of(checkpoint)]
        if earlier:
            make_latest(earlier[-1])
    checkpoint.mkdir(parents=True, exist_ok=True)
    mark_unfinished(checkpoint)
    for name in data_files(checkpoint):
        (checkpoint / name).unlink()


def mark_unfinished(checkpoint: Path) -> None:
    (checkpoint / SAVING).touch()
    (checkpoint / MANIFEST).unlink(missing_ok=True)


def _repair(folder: Path, damaged: Path | None = None) -> str:
    steps = [step_of(path) for path in complete_checkpoints(folder) if path != damaged]
    example = f" (`echo {steps[-1]} > {folder / TRACKER}`)" if steps else ""
    return f"Write the step of a whole checkpoint into the tracker{example}, or use another folder."


def damage_error(checkpoint: Path, problem: str) -> ConfigError:
    return ConfigError(f"Checkpoint {checkpoint} is corrupt: {problem}. {_repair(checkpoint.parent, checkpoint)}")


def read_manifest(checkpoint: Path, *, check_files: bool = True) -> dict[str, Any] | None:
    """None for a stock Megatron checkpoint. The ranks of a job leave `check_files` out, and check a share each."""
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
        entries = {name: (int(entry["bytes"]), int(entry["crc32"])) for name, entry in manifest["files"].items()}
    except ConfigError:
        raise
    except (ValueError, KeyError, TypeError, AttributeError):
        raise damage_error(checkpoint, f"{MANIFEST} cannot be read") from None
    check_sizes(checkpoint, manifest, entries if check_files else ())
    return manifest


def check_sizes(checkpoint: Path, manifest: Mapping[str, Any], names: Iterable[str]) -> None:
    for name in names:
        size = manifest["files"][name]["bytes"]
        if not (checkpoint / name).is_file():
            raise damage_error(checkpoint, f"{name} is missing")
        if (actual := (checkpoint / name).stat().st_size) != size:
            raise damage_error(checkpoint, f"{name} has {actual} bytes, not {size}")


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
    """From the folders' listings alone, which costs no request for each file."""
    files = (folder / name for folder, _, names in checkpoint.walk() for name in names)
    return sorted(str(path.relative_to(checkpoint)) for path in files if path.name not in (MANIFEST, SAVING))


def write_manifest(
    checkpoint: Path, manifest: Mapping[str, Any], written: Mapping[str, FileEntry] | None = None
) -> None:
    """The last step of a save: a folder with a manifest is complete. Only files that are not in `written` are read."""
    files, listed = dict(written or {}), set(data_files(checkpoint))
    if unseen := [name for name in files if name not in listed and not (checkpoint / name).exists()]:
        raise ConfigError(
            f"Another rank wrote {checkpoint / unseen[0]}, but rank 0 does not see it, so nothing was saved. "
            "Give --save a folder that all nodes share."
        )
    for name, crc32 in checksums(checkpoint, listed - files.keys()).items():
        with (checkpoint / name).open("rb") as file:
            os.fsync(file.fileno())  # Megatron syncs none of its small files, and the host may fail
            files[name] = FileEntry(bytes=os.fstat(file.fileno()).st_size, crc32=crc32)
    text = json.dumps({**manifest, "files": dict(sorted(files.items()))}, indent=1)
    replace_text(checkpoint / MANIFEST, text + "\n")
    (checkpoint / SAVING).unlink(missing_ok=True)
