"""Reading documents from text, JSON Lines, CSV, TSV and Parquet files, and telling which of these a file is."""

import io
import json
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import BinaryIO, Literal, cast

import zstandard

from yunmo_megatron.data.streams import UNDECODED, TextStream, format_suffix
from yunmo_megatron.data.table_header import Header, column_list, find_header
from yunmo_megatron.data.tables import column_cells
from yunmo_megatron.errors import ConfigError, suggest

Format = Literal["text", "json", "table", "parquet", "workbook"]

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TABLE_SUFFIXES = (".csv", ".tsv")
_WORKBOOK_SUFFIXES = (".xlsx", ".xlsm", ".xls", ".ods")
_JSON_OBJECT = re.compile(r'\s*(\[\s*)?\{\s*("(\\.|[^"\\\n])*"\s*:|\}\s*$)')


class BadRecord(Exception):
    """One record cannot be used; the rest of its file can."""


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Splits files into documents, holding one record in memory at a time."""

    text_key: str | None = None
    """The JSON key or the column that holds the text. If it is given, a file's content tells its format.

    If it is None, the key is "text", and only a file's extension marks it as JSON Lines or a table.
    """
    by_line: bool = False
    """Each line of a text file is a document, and not the whole file."""
    max_record_mib: int
    """The longest record, in units of 2^20 characters."""
    reject: Callable[[str], None]
    """Called with a message that names each bad record's file and line. If it returns, the record is skipped."""
    warn: Callable[[str], None] = lambda message: None
    """Called with a message when a file is read in a way that may be unexpected."""
    track: Callable[[BinaryIO], BinaryIO] = lambda file: file
    """Wraps each file that is opened, so that a progress bar can count the bytes read."""
    formats: dict[Path, Format] = field(default_factory=dict)
    """Filled in with the format of each file that has been checked or read."""

    def documents(self, path: Path) -> Iterator[str]:
        """The documents in a file, without the blank ones. Raises `ConfigError` if it is unreadable or truncated."""
        with self._open(path) as records:
            yield from filter(str.strip, records)

    def check(self, path: Path) -> None:
        """Raise `ConfigError` if a table lacks the text's column. Reads only a file's start, and nothing of a pipe."""
        if path.is_file() and (self.text_key is not None or format_suffix(path) in (*_TABLE_SUFFIXES, ".parquet")):
            with replace(self, warn=lambda message: None, track=lambda file: file)._open(path):
                pass

    @property
    def _key(self) -> str:
        return "text" if self.text_key is None else self.text_key

    @contextmanager
    def _open(self, path: Path) -> Iterator[Iterator[str]]:
        try:
            with path.open("rb") as file:
                self.formats[path], records = self._choose_format(path, self.track(file))
                yield records
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. If it is cut short or damaged, fetch it again.") from None

    def _choose_format(self, path: Path, file: BinaryIO) -> tuple[Format, Iterator[str]]:
        """The file's format, and its records, of which none has been read yet."""
        stream, suffix = io.BufferedReader(cast(io.RawIOBase, file), 1 << 20), format_suffix(path)
        magic = stream.peek(4)[:4]
        if magic == b"PAR1":
            self._check_parquet(path)
            return "parquet", self._parquet(path)
        if suffix in _WORKBOOK_SUFFIXES and magic in (b"PK\x03\x04", b"\xd0\xcf\x11\xe0"):
            return "workbook", self._workbook(path)
        text, keyed, named_table = TextStream(path, stream), self.text_key is not None, suffix in _TABLE_SUFFIXES
        if suffix in _JSON_SUFFIXES or (keyed and _starts_as_json(text.start)):
            return "json", self._lines(path, text, is_json=True)
        header = find_header(text.start, self._key) if keyed or named_table else None
        if header and keyed and not named_table and ("\0" in text.start[:512] or not header.is_convincing):
            header = None
        if header and (keyed or (header.has_key and not header.may_be_data and not self.by_line)):
            return "table", self._table(path, text, header, header.column_of(self._key, path))
        if header:
            self.warn(
                f"{path} is read as plain text. For a document a row, name a column with --text-key. "
                f"{header.describe()}"
            )
        return "text", self._lines(path, text, is_json=False) if self.by_line else self._whole(path, text)

    def _whole(self, path: Path, text: TextStream) -> Iterator[str]:
        whole = text.read((self.max_record_mib << 20) + 1)
        try:
            yield self._checked(whole, " Use --by-line, or split the file.")
        except BadRecord as problem:
            damage = UNDECODED.search(whole) or re.search("\0", whole)
            self.reject(f"{path}, line {whole.count('\n', 0, damage.start() if damage else 0) + 1}: {problem}")

    def _lines(self, path: Path, text: TextStream, *, is_json: bool) -> Iterator[str]:
        for number, line in enumerate(iter(lambda: text.readline((self.max_record_mib << 20) + 2), ""), 1):
            try:
                yield self._line(line.removesuffix("\n").removeprefix("\ufeff"), is_json, number)
            except BadRecord as problem:
                self.reject(f"{path}, line {number}: {problem}")
                while line and not line.endswith("\n"):  # skip the rest of a line that is too long
                    line = text.readline(1 << 20)

    def _table(self, path: Path, text: TextStream, header: Header, column: int) -> Iterator[str]:
        if header.titles:
            self.warn(f"{path}: line {header.lines} is taken as the header, and the lines above it are left out.")
        max_row_mib = max(64, 3 * self.max_record_mib)  # with room for doubled quotes and for the other columns
        has_text = False
        for number, cell in column_cells(path, text, header, column, max_row_mib, self.reject):
            has_text = has_text or bool(cell.strip())
            try:
                yield self._checked(cell)
            except BadRecord as problem:
                self.reject(f"{path}, line {number}: {problem}")
        if not has_text:
            self.warn(f"{path} has no text in its column '{self._key}'.")

    def _workbook(self, path: Path) -> Iterator[str]:
        self.reject(f"{path} is a spreadsheet's workbook, not text. Save its sheet as 'CSV UTF-8'.")
        yield from ()

    def _checked(self, text: str, hint: str = "") -> str:
        if len(text) > self.max_record_mib << 20:
            raise BadRecord(f"the record is over the limit of {self.max_record_mib} MiB (--max-record-mib).{hint}")
        if "\0" in text:
            raise BadRecord("it holds zero bytes, so it is not text.")
        if not text.isascii() and UNDECODED.search(text):
            raise BadRecord("it is neither UTF-8 nor UTF-16. Convert the file to UTF-8.")
        return text

    def _line(self, line: str, is_json: bool, number: int) -> str:
        if not self._checked(line).strip() or not is_json:
            return line
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            whole_file = " JSON Lines has one whole object on each line." * (number == 1)
            raise BadRecord(f"not valid JSON ({getattr(error, 'msg', 'too deep or too long')}).{whole_file}") from None
        if not isinstance(record, dict):
            raise BadRecord(f"a {type(record).__name__}, where JSON Lines has one object on each line.")
        if self._key not in record:
            raise BadRecord(f"no key '{self._key}'. {suggest(self._key, record)} Name it with --text-key.")
        text = self._text(record[self._key])
        if not text.isascii() and UNDECODED.search(text):
            raise BadRecord("its text has half of a \\u surrogate pair, which is not a character.")
        return text

    def _text(self, value: object) -> str:
        if not isinstance(value, str):
            raise BadRecord(f"'{self._key}' is {'null' if value is None else type(value).__name__}, not text.")
        return value

    def _check_parquet(self, path: Path) -> None:
        import pyarrow
        from pyarrow import parquet

        try:
            names = parquet.read_schema(path).names
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise OSError(str(error)) from None
        if self._key not in names:
            raise ConfigError(
                f"{path} has no column '{self._key}'. Its columns are {column_list(names)}. Name one with --text-key."
            )

    def _parquet(self, path: Path) -> Iterator[str]:
        import pyarrow
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                batches = file.iter_batches(256, columns=[self._key])
                for row, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
                    try:
                        if len(self._text(value)) > self.max_record_mib << 20:
                            self._checked(value)
                        yield value
                    except BadRecord as problem:
                        self.reject(f"{path}, row {row}: {problem}")
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise OSError(str(error)) from None


def _starts_as_json(start: str) -> bool:
    """Whether a text begins with a JSON object, or has one on most of its first lines."""
    lines = [line.removeprefix("\ufeff") for line in start.split("\n", 30)[:30] if line.strip()]
    objects = sum(bool(_JSON_OBJECT.match(line)) for line in lines)
    return bool(_JSON_OBJECT.match(start)) or 2 * objects > len(lines)


def find_files(inputs: Sequence[Path], output: Path) -> list[Path]:
    """The files to read, in order.

    Args:
        inputs: Files and folders. A folder gives all files below it, sorted by path, except hidden ones.
        output: The prefix of the dataset being written. Its files are not taken from a folder as input.
    """
    files = []
    outputs = [Path(f"{output.resolve()}.{extension}") for extension in ("bin", "idx", "yunmo.json", "tokenizer")]
    for path in inputs:
        if not path.exists():
            raise ConfigError(f"{path} does not exist.")
        found = (base / name for base, _, names in path.walk(follow_symlinks=True) for name in names)
        visible = (file for file in found if not any(part.startswith(".") for part in file.relative_to(path).parts))
        kept = (file for file in visible if not any(map(file.resolve().is_relative_to, outputs)))
        files += sorted(kept) if path.is_dir() else [path]
    return files
