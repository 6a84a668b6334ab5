"""A benchmark's command line, and its results as tables and JSON."""

import json
import platform
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from rich.box import MARKDOWN
from rich.table import Table

from yunmo_megatron.registry.manifest import package_versions
from yunmo_megatron.training.display import make_console

Row = dict[str, Any]


def arguments(summary: str | None, parts: Sequence[str] = (), *, plots: bool = False) -> Namespace:
    parser = ArgumentParser(description=summary)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    if parts:
        parser.add_argument("--only", nargs="+", choices=parts, default=list(parts), help="run only these parts")
    if plots:
        parser.add_argument("--plot", type=Path, metavar="IMAGE", help="also draw the results")
    return parser.parse_args()


class Report:
    """The file is rewritten after each table, so a run that is cut short keeps what it has."""

    def __init__(self, path: Path | None) -> None:
        import torch

        card = torch.cuda.get_device_name() if torch.cuda.device_count() else platform.machine()
        self.path, self.tables = path, dict[str, list[Row]]()
        self.head = {"format": "yunmo-benchmark-v1", "device": card, "packages": package_versions("transformers")}
        print(f"On {card}, torch {torch.__version__}", flush=True)

    def add(self, title: str, rows: list[Row]) -> None:
        """Values that are lists or mappings go to the JSON alone."""
        self.keep(title, rows)
        columns = {key: None for row in rows for key, value in row.items() if not isinstance(value, list | dict)}
        table = Table(*columns, title=title, title_justify="left", box=MARKDOWN)
        for row in rows:
            table.add_row(*(_cell(row.get(key)) for key in columns))
        make_console().print(table)

    def keep(self, title: str, rows: list[Row]) -> None:
        """Write a table, finished or not, without printing it."""
        self.tables[title] = rows
        if self.path:
            self.path.write_text(json.dumps(self.head | {"tables": self.tables}, indent=1) + "\n")


def _cell(value: Any) -> str:
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
    return "" if value is None else f"{value:,}" if type(value) is int else str(value)
