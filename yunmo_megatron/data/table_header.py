"""Finding the header of a CSV or TSV file: its line, its delimiter, and the column that holds the text."""

import csv
import io
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from yunmo_megatron.data.streams import START_CHARACTERS, UNDECODED
from yunmo_megatron.errors import ConfigError

_DELIMITERS = "\t;,"
"""In order of preference, where several fit a file equally well."""
_NO_DELIMITER = "\ud800"
"""Decoded text never holds this. In a table of one column, an unquoted comma is part of the text."""
_EXCEL_DELIMITER_LINE = re.compile(r'"?sep=(\\t|[^"\n])"?[,;\t ]*\n', re.IGNORECASE)
_ROWS_EXAMINED = 30
_COLUMNS_SHOWN = 50


@dataclass(frozen=True, kw_only=True)
class Header:
    """The row that names a table's columns, and how the rows below it are written."""

    names: Sequence[str]
    lines: int
    """The number of lines from the top of the file to the end of the header."""
    delimiter: str
    spaced: bool
    """A space follows each delimiter, as in a table typed by hand, and is not part of the cell."""
    titles: Sequence[Sequence[str]]
    """The rows above the header, without blank ones."""
    has_key: bool
    """One of the names is the text key."""
    rows_fit: bool
    """It has several columns, and most of the first rows have as many."""
    declared: bool
    """Excel's `sep=` line gave the delimiter."""

    @property
    def is_convincing(self) -> bool:
        """Whether the content alone shows a table. Prose has commas too, so it takes two signs out of three."""
        filled = _filled(self.names)
        if self.declared or len(filled) == 1:
            return self.declared or (self.has_key and not self.titles)
        like_a_sentence = self.delimiter != "\t" and any(name.startswith(" ") for name in self.names)
        short = all(len(name.split()) <= 2 and not name.endswith((".", "!", "?")) for name in filled)
        like_code = any(name.count("(") != name.count(")") for name in filled)
        return self.has_key + self.rows_fit + ((short or not like_a_sentence) and not like_code) >= 2

    @property
    def may_be_data(self) -> bool:
        """Whether the rows above it look as much like a table as it does, so that it may be no header at all."""
        return any(len(_filled(row)) >= min(2, len(_filled(self.names))) for row in self.titles)

    def describe(self) -> str:
        """A sentence that names the columns."""
        if not self.titles:
            return f"Its columns are {column_list(self.names)}."
        return f"Its first row is {column_list(self.titles[0])}, and line {self.lines} has {column_list(self.names)}."

    def column_of(self, key: str, path: Path) -> int:
        """The index of the one column named `key`. Otherwise raises a `ConfigError` that names `path`."""
        matches = [index for index, name in enumerate(self.names) if name == key] or _matches(self.names, key)
        if not matches and UNDECODED.search("".join(self.names)):
            raise ConfigError(f"The header of {path} is neither UTF-8 nor UTF-16. Save the table as 'CSV UTF-8'.")
        if not matches:
            raise ConfigError(
                f"{path} has no column '{key}'. {self.describe()} Name one with --text-key. If these are not names "
                "of columns, add a header row; if the file is plain text, prepare it without --text-key."
            )
        if len(matches) > 1:
            numbers = " and ".join(str(index + 1) for index in matches)
            raise ConfigError(f"{path}: columns {numbers} are each named '{key}'. Rename all but the one to read.")
        if self.may_be_data:
            raise ConfigError(
                f"{path} has '{key}' in line {self.lines}, but its first row is {column_list(self.titles[0])}. "
                f"If line {self.lines} is the header, delete the lines above it. Otherwise name a column of the "
                "first row with --text-key."
            )
        return matches[0]


def find_header(start: str, key: str) -> Header | None:
    """The most likely header of a text, taken as a table; None if it is blank.

    Args:
        start: The beginning of the text.
        key: The name of the wanted column. A delimiter that yields this name is preferred.
    """
    declaration = _EXCEL_DELIMITER_LINE.match(start)
    delimiters = declaration[1].lower().replace("\\t", "\t") if declaration else _DELIMITERS
    headers = filter(None, (_header_with(delimiter, start, key, bool(declaration)) for delimiter in delimiters))
    return max(headers, key=_likelihood, default=None)


def _likelihood(header: Header) -> tuple[bool, bool, bool, int, int]:
    clear_key = header.has_key and not header.may_be_data
    return clear_key, header.has_key, header.rows_fit, -len(header.titles), len(header.names)


def _header_with(delimiter: str, start: str, key: str, declared: bool) -> Header | None:
    lines = io.StringIO(start.partition("\n")[2] if declared else start)
    reader = csv.reader(lines, delimiter=delimiter)
    numbered = list(islice(((declared + reader.line_num, row) for row in reader if _filled(row)), _ROWS_EXAMINED))
    if not numbered:
        return None
    cut_short = len(start) == START_CHARACTERS and not lines.read(1)
    rows = [row for _, row in numbered]
    wide = [index for index, row in enumerate(rows) if len(_filled(row)) > 1]
    with_key = [index for index, row in enumerate(rows) if _matches(row, key)]
    position = (with_key or wide or [0])[0]
    names, below = rows[position], rows[position + 1 : -1 if cut_short else None]
    fitting = [row for row in below if len(row) == len(names)]
    most_fit = len(fitting) > max(len(below) / 2, position) if below else cut_short and not position
    unquoted = (cell for row in fitting for cell in row[1:] if cell and not {delimiter, "\n", '"'} & set(cell))
    return Header(
        names=names,
        lines=numbered[position][0],
        delimiter=delimiter if declared or len(names) > 1 else _NO_DELIMITER,
        spaced=len(names) > 1 and all(cell.startswith(" ") for cell in (*names[1:], *unquoted)),
        titles=rows[:position],
        has_key=bool(with_key),
        rows_fit=len(names) > 1 and most_fit,
        declared=declared,
    )


def plain_name(name: str) -> str:
    """A column's name without what people do not see as a difference: case, spaces, quotes, a byte-order mark."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split()).strip('\ufeff\u200b" ')


def column_list(names: Sequence[str]) -> str:
    """The names of a table's columns, for a message."""
    filled = _filled(names)
    shown = ", ".join(repr(name.strip()[:80]) for name in filled[:_COLUMNS_SHOWN])
    return shown + f" and {len(filled) - _COLUMNS_SHOWN} more" * (len(filled) > _COLUMNS_SHOWN)


def _matches(names: Sequence[str], key: str) -> list[int]:
    wanted = plain_name(key)
    return [index for index, name in enumerate(names) if plain_name(name) == wanted]


def _filled(row: Sequence[str]) -> list[str]:
    return [cell for cell in row if cell.strip()]
