"""Reading documents from text, JSON Lines and Parquet files. The first two may be compressed with gzip or zstd."""

import codecs
import gzip
import io
import json
import re
import zlib
from collections.abc import Buffer, Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO, cast

import zstandard

from yunmo_megatron.config.files import encoding_of
from yunmo_megatron.errors import ConfigError, suggest

_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_UNDECODED = re.compile("[\ud800-\udfff]")
# Undecodable bytes become a lone surrogate, so that only their record is rejected. `surrogateescape` fails on UTF-16.
codecs.register_error("yunmo_mark", lambda error: ("\udc80", error.end))


class BadRecord(Exception):
    """One record cannot be used; the rest of its file can."""


@dataclass(frozen=True, kw_only=True)
class Reader:
    """Splits files into documents, holding one record in memory at a time."""

    text_key: str = "text"
    """The JSON key or Parquet column that holds the text."""
    by_line: bool = False
    """Each line of a text file is a document, and not the whole file."""
    max_record_mib: int
    """The longest record, in units of 2^20 characters."""
    reject: Callable[[str], None]
    """Called with a message that names each bad record's file and line. If it returns, the record is skipped."""
    track: Callable[[BinaryIO], BinaryIO] = lambda file: file
    """Wraps each file that is opened, so that a progress bar can count the bytes read."""

    def documents(self, path: Path) -> Iterator[str]:
        """The documents in a file, without the blank ones. Raises `ConfigError` if it is unreadable or truncated."""
        try:
            with path.open("rb") as file:
                yield from filter(str.strip, self._records(path, self.track(file)))
        except (OSError, EOFError, zlib.error, zstandard.ZstdError) as error:
            raise ConfigError(f"Cannot read {path}: {error}. If it is cut short or damaged, fetch it again.") from None

    def _records(self, path: Path, file: BinaryIO) -> Iterator[str]:
        stream: Any = io.BufferedReader(cast(io.RawIOBase, file), 1 << 20)
        magic = stream.peek(4)[:4]
        if magic == b"PAR1":
            yield from self._parquet(path)
            return
        if magic[:2] == b"\x1f\x8b":
            stream = gzip.GzipFile(fileobj=stream)
        elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # a zstd frame, or a skippable one
            stream = io.BufferedReader(_Zstandard(stream), 1 << 20)
        elif path.suffix.lower() in (*_COMPRESSED_SUFFIXES, ".parquet") and magic:
            raise OSError(f"it is not the {path.suffix} file that its name says")
        text = io.TextIOWrapper(stream, encoding_of(stream.peek(512)[:512]), errors="yunmo_mark")
        plain_name = path.stem if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.name
        is_json = Path(plain_name).suffix.lower() in _JSON_SUFFIXES
        limit = self.max_record_mib << 20
        if is_json or self.by_line:
            for number, line in enumerate(iter(lambda: text.readline(limit + 2), ""), 1):
                try:
                    yield self._line(line.removesuffix("\n").removeprefix("\ufeff"), is_json, number)
                except BadRecord as problem:
                    self.reject(f"{path}, line {number}: {problem}")
                    while line and not line.endswith("\n"):  # skip the rest of a line that is too long
                        line = text.readline(1 << 20)
            return
        whole = text.read(limit + 1)
        try:
            yield self._checked(whole, " Use --by-line, or split the file.")
        except BadRecord as problem:
            damage = _UNDECODED.search(whole) or re.search("\0", whole)
            self.reject(f"{path}, line {whole.count('\n', 0, damage.start() if damage else 0) + 1}: {problem}")

    def _checked(self, text: str, hint: str = "") -> str:
        if len(text) > self.max_record_mib << 20:
            raise BadRecord(f"the record is over the limit of {self.max_record_mib} MiB (--max-record-mib).{hint}")
        if "\0" in text:
            raise BadRecord("it holds zero bytes, so it is not text.")
        if not text.isascii() and _UNDECODED.search(text):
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
        if self.text_key not in record:
            raise BadRecord(f"no key '{self.text_key}'. {suggest(self.text_key, record)} Name it with --text-key.")
        text = self._text(record[self.text_key])
        if not text.isascii() and _UNDECODED.search(text):
            raise BadRecord("its text has half of a \\u surrogate pair, which is not a character.")
        return text

    def _text(self, value: object) -> str:
        if not isinstance(value, str):
            raise BadRecord(f"'{self.text_key}' is {'null' if value is None else type(value).__name__}, not text.")
        return value

    def _parquet(self, path: Path) -> Iterator[str]:
        import pyarrow
        from pyarrow import parquet

        try:
            with parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
                if self.text_key not in (names := file.schema_arrow.names):
                    hint = suggest(self.text_key, names)
                    raise ConfigError(f"{path} has no column '{self.text_key}'. {hint} Name it with --text-key.")
                batches = file.iter_batches(256, columns=[self.text_key])
                for row, value in enumerate((value for batch in batches for value in batch[0].to_pylist()), 1):
                    try:
                        if len(self._text(value)) > self.max_record_mib << 20:
                            self._checked(value)
                        yield value
                    except BadRecord as problem:
                        self.reject(f"{path}, row {row}: {problem}")
        except (pyarrow.ArrowException, UnicodeDecodeError) as error:
            raise OSError(str(error)) from None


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


class _Zstandard(io.RawIOBase):
    """Decompresses zstd, and raises at a truncated frame, where `zstandard.open` would end without an error."""

    def __init__(self, source: BinaryIO) -> None:
        self.source, self.frame, self.ready = source, None, memoryview(b"")
        self.decompressor = zstandard.ZstdDecompressor(max_window_size=1 << 31)
        self.leftover = b""

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Buffer) -> int:
        while not self.ready:
            block, self.leftover = (self.leftover or self.source.read(1 << 12), b"")  # small: it may grow 30,000-fold
            if not block:
                if self.frame is not None:
                    raise EOFError("it ends in the middle of a zstd frame")
                return 0
            frame: Any = self.frame or self.decompressor.decompressobj()
            self.ready = memoryview(frame.decompress(block))
            self.frame, self.leftover = (None, frame.unused_data) if frame.eof else (frame, b"")
        target = memoryview(buffer)
        count = min(len(target), len(self.ready))
        target[:count], self.ready = self.ready[:count], self.ready[count:]
        return count
