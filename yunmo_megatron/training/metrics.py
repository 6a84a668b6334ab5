"""The `--metrics` file: JSON Lines, one object a step."""

import json
import shutil
from pathlib import Path
from typing import Any

from yunmo_megatron.config.files import encoding_of, replace_text
from yunmo_megatron.errors import ConfigError

METRICS_FORMAT_VERSION = 1


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """A last line that a kill cut short is left out."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    lines, records = raw.decode(encoding_of(raw), errors="replace").split("\n"), []
    for number, line in enumerate(lines, 1):
        try:
            record = json.loads(line) if line.strip() else None
            if record is not None and type(record["step"]) is not int:
                raise TypeError
        except (ValueError, KeyError, TypeError, RecursionError):
            if number == len(lines) and '{"step": '.startswith(line[:9]):
                break
            raise ConfigError(
                f"{path}, line {number}: this is not a step's metrics. Name a file that --metrics wrote."
            ) from None
        if record is not None:
            if record.get("format_version", 1) != METRICS_FORMAT_VERSION:
                raise ConfigError(f"{path}, line {number}: written by a later release. Upgrade yunmo_megatron.")
            records.append(record)
    return records


class MetricsFile:
    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
        except OSError as error:
            raise ConfigError(f"Cannot write --metrics {path}: {error.strerror}.") from None

    def forget_after(self, step: int) -> Path | None:
        """A resumed run does those steps again. If there were any, returns a copy of the file as it was."""
        if not self.path.is_file():
            return None
        records, copy = read_metrics(self.path), None
        kept = [record for record in records if record["step"] <= step]
        if len(kept) < len(records):
            copy = shutil.copyfile(self.path, self.path.with_name(f"{self.path.name}.old"))
        replace_text(self.path, "".join(json.dumps(record) + "\n" for record in kept))
        return copy

    def append(self, record: dict[str, Any]) -> None:
        with self.path.open("a") as file:
            file.write(json.dumps(record | {"format_version": METRICS_FORMAT_VERSION}) + "\n")
