"""What the terminal shows: the patch table, progress and a summary. Megatron's own output goes to a log."""

import math
import os
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, TextIO

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn
from rich.table import Table

from yunmo_megatron.description import Backend
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry import Selection

_LINES_A_RUN = 20
"""Where there is no terminal to redraw, about this many steps are printed."""


def make_console(file: TextIO | None = None) -> Console:
    console = Console(file=file, markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 160
    return console


def duration_in_words(seconds: float) -> str:
    """In its two largest units, as in `3h 07m`."""
    minutes, seconds = divmod(math.ceil(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    days, hours = divmod(hours, 24)
    if days or hours:
        return f"{days}d {hours:02}h" if days else f"{hours}h {minutes:02}m"
    return f"{minutes}m {seconds:02}s" if minutes else f"{seconds}s"


def patch_table(selection: Selection, notes: Mapping[str, Sequence[str]], backend: Backend | None = None) -> Table:
    """The start-up table: whose layers the run uses, and each patch with its settings and its `notes`."""
    table = Table("patch", "why", "settings and choices", title=f"Patches, on {selection.device}", title_justify="left")
    if backend:
        table.add_row("(layers)", backend.reason, f"{backend} (--transformer-impl {backend.name})", end_section=True)
    for patch in selection.patches:
        given = [
            f"{key}={selection.options[patch.name][key]}" for key in patch.options if key in selection.given[patch.name]
        ]
        engine = [f"{key}={getattr(selection.engine, key)}" for key in patch.engine_defaults]
        off = [f"{change} is switched off" for change in sorted(selection.switched_off.get(patch.name, ()))]
        lines = [*given, *engine, *off, *notes.get(patch.name, ())]
        table.add_row(patch.name, selection.reasons[patch.name], "\n".join(lines))
    for name, why in selection.stepped_aside.items():
        table.add_row(name, "off: it stepped aside", why)
    return table


class Display:
    """Only rank 0 shows anything but errors and warnings."""

    def __init__(self, rank: int, *, notes_to_stderr: bool = False) -> None:
        sys.stdout.flush()
        self.output = os.fdopen(os.dup(1), "w", buffering=1, errors="replace")
        self.errors = os.fdopen(os.dup(2), "w", buffering=1, errors="replace")
        self.console = make_console(self.errors if notes_to_stderr else self.output)
        self.rank, self.console.quiet = rank, rank != 0
        self.log: Path | None = None
        self._progress: Progress | None = None
        self._first_step = self._last_step = 0

    def capture(self, directory: Path | None, name: str) -> None:
        """From here on, whatever else the process prints goes to this rank's log, C++ included."""
        folder = (
            directory or Path("yunmo-logs" if os.access(".", os.W_OK) else tempfile.mkdtemp(prefix="yunmo-")) / name
        )
        self.log = folder / f"rank{self.rank}.log"
        try:
            folder.mkdir(parents=True, exist_ok=True)
            descriptor = os.open(self.log, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644)
        except OSError as error:
            raise ConfigError(f"Cannot write the log {self.log}: {error.strerror}. Choose another --log-dir.") from None
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(descriptor, number)
        os.close(descriptor)
        self.say(f"Megatron's output goes to {self.log}")

    def say(self, message: str | Table, style: str | None = None) -> None:
        self.console.print(message, style=style, soft_wrap=isinstance(message, str))
        if self.log and isinstance(message, str):
            print(f"[yunmo] {message}", flush=True)

    def warn(self, message: str) -> None:
        """From any rank."""
        print(message, file=self.errors, flush=True)

    def fail(self, message: str) -> None:
        self.stop()
        self.warn(message)

    def start(self, step: int, last_step: int) -> None:
        self._first_step, self._last_step = step, last_step
        if self.console.is_terminal and self.log and self.rank == 0:
            columns = (BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}"))
            self._progress = Progress(*columns, console=self.console, redirect_stdout=False, redirect_stderr=False)
            self._progress.add_task("", total=last_step, completed=step)
            self._progress.start()

    def step(self, record: Mapping[str, Any], seconds_left: float | None = None) -> None:
        step, line = record["step"], f"loss {record['loss']:.4f}  {record['tokens_per_second']:,.0f} tokens/s"
        line += f"  MFU {record['mfu']:.1%}" if "mfu" in record else ""
        line += f"  {duration_in_words(seconds_left)} left" if seconds_left else ""
        every = min(100, max(1, self._last_step // _LINES_A_RUN))
        if self._progress:
            self._progress.update(self._progress.task_ids[0], completed=step, description=line)
        elif self.log and (step % every == 0 or step in (self._first_step + 1, self._last_step)):
            self.console.print(f"step {step}/{self._last_step}  {line}")

    def stop(self) -> None:
        if self._progress:
            self._progress.stop()
            self._progress = None
