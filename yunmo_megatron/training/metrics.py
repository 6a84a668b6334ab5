"""The `--metrics` file: JSON Lines, one object a step."""

import json
import shutil
from pathlib import Path
from typing import Any

from yunmo_megatron.config.files import replace_text
from yunmo_megatron.errors import ConfigError

METRICS_FORMAT_VERSION = 1
_START = '{"step": '


def read_metrics(path: Path) -> list[dict[str, Any]]:
    """The record of each step in a metrics file. What a crash leaves is passed over: a cut line, or zero bytes."""
    try:
        raw = path.read_bytes()
    except OSError as error:
        raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
    lines, records = raw.decode(json.detect_encoding(raw), errors="replace").replace("\0", "").split("\n"), []
    for number, line in enumerate(lines, 1):
        if line.startswith("{"):
            line = line[max(0, line.rfind(_START)) :]  # a later run may have appended to a cut line
        try:
            record = json.loads(line) if line.strip() else None
            if record is not None and type(record["step"]) is not int:
                raise TypeError
        except (ValueError, KeyError, TypeError, RecursionError):
            if _START.startswith(line[: len(_START)]) and not line.rstrip().endswith("}"):
                continue
            if number == len(lines) and line.startswith(_START):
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
    """Writes a metrics file. It creates the file at once, so that a bad `path` fails before training starts."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.open("a").close()
        except OSError as error:
            raise ConfigError(f"Cannot write --metrics {path}: {error.strerror}.") from None

    def forget_after(self, step: int) -> Path | None:
        """Remove the records after `step`, because a run that resumes from there repeats those steps.

        Returns:
            The path of a backup of the whole file, or None if no record was removed.
        """
        if not self.path.is_file():
            return None
        records, backup = read_metrics(self.path), None
        kept = [record for record in records if record["step"] <= step]
        if len(kept) < len(records):
            backup = shutil.copyfile(self.path, self.path.with_name(f"{self.path.name}.old"))
        self._rewrite(kept)
        return backup

    def add_to(self, record: dict[str, Any], figures: dict[str, Any]) -> None:
        """Add `figures` to the record of `record["step"]`. If the file has none, `record` is put in for it.

        The file is replaced atomically. A pipe cannot be, and gets the record once more.
        """
        if not self.path.is_file():
            return self.append(record | figures)
        records = read_metrics(self.path)
        found = next((own for own in reversed(records) if own["step"] == record["step"]), None)
        if found is None:
            found = record | {"format_version": METRICS_FORMAT_VERSION}
            records.insert(sum(own["step"] < record["step"] for own in records), found)
        found.update(figures)
        self._rewrite(records)

    def _rewrite(self, records: list[dict[str, Any]]) -> None:
        replace_text(self.path.resolve(), "".join(json.dumps(record) + "\n" for record in records))

    def append(self, record: dict[str, Any]) -> None:
        """Add one step's record. Its first key must be `step`, by which an incomplete line is recognized."""
        with self.path.open("a") as file:
            file.write(json.dumps(record | {"format_version": METRICS_FORMAT_VERSION}) + "\n")
