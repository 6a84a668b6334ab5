"""Reading one column of a CSV or TSV file, a row at a time."""

import csv
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from yunmo_megatron.data.streams import TextStream
from yunmo_megatron.data.table_header import Header, plain_name
from yunmo_megatron.errors import ConfigError

_QUOTING = (
    "Put a cell in double quotes if it holds a delimiter, a newline or a quote, and write each quote in it twice."
)


def column_cells(
    path: Path, text: TextStream, header: Header, column: int, max_row_mib: int, reject: Callable[[str], None]
) -> Iterator[tuple[int, str]]:
    """The line at which each row begins, and its cell in one column. Blank rows and repeated headers are left out.

    Args:
        path: The file's name, for messages.
        text: Its text, of which nothing has been read.
        header: As `find_header` returns it.
        column: The column's index.
        max_row_mib: Reading stops at a row of more than this many times 2^20 characters, so that a quote that is
            never closed cannot fill the memory.
        reject: Called with a message for each bad row. If it returns, the row is skipped.

    Raises:
        ConfigError: It is not clear where a row ends, so it cannot be skipped without losing others.
    """
    first_line, row_characters, limit = header.lines + 1, 0, max_row_mib << 20

    def lines() -> Iterator[str]:
        nonlocal row_characters
        while line := text.readline(limit + 1):
            row_characters += len(line)
            if row_characters > limit:
                raise ConfigError(
                    f"{path}, line {first_line}: the row is over {max_row_mib} MiB. Close its open quote, or else "
                    "raise --max-record-mib."
                )
            yield line

    for _ in range(header.lines):
        text.readline(limit)
    csv.field_size_limit(sys.maxsize)  # `lines` sets the limit instead
    rows = csv.reader(lines(), delimiter=header.delimiter, skipinitialspace=header.spaced, strict=True)
    width, names = len(header.names), [plain_name(name) for name in header.names]
    while True:
        first_line, row_characters = header.lines + rows.line_num + 1, 0
        try:
            row = next(rows)
        except StopIteration:
            return
        except csv.Error:
            problem = f"{path}, line {first_line}: a quote opens a cell and does not close at the cell's end"
            if (last_line := header.lines + rows.line_num) > first_line:
                raise ConfigError(f"{problem}, so the rows up to line {last_line} run together. {_QUOTING}") from None
            reject(f"{problem}. {_QUOTING}")
            continue
        if not any(map(str.strip, row)):
            continue
        if len(row) <= column or any(map(str.strip, row[width:])):
            reject(
                f"{path}, line {first_line}: the header has {width} cells and this row has {len(row)}, so its "
                f"{header.names[column].strip()!r} is {'missing' if len(row) <= column else 'unclear'}. {_QUOTING}"
            )
        elif width == 1 or len(row) != width or not _is_header(row, names):
            yield first_line, row[column]


def _is_header(row: list[str], names: list[str]) -> bool:
    """Whether a row repeats the header, as it does where several files were joined into one."""
    return all(plain_name(cell[: len(name) + 64]) == name for cell, name in zip(row, names, strict=True))
