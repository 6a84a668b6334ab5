"""From a file's bytes to its text: gzip or zstd, UTF-8 or UTF-16, and any kind of line ending."""

import codecs
import gzip
import io
import re
from collections.abc import Buffer
from pathlib import Path
from typing import Any, BinaryIO

import zstandard

from yunmo_megatron.config.files import encoding_of

UNDECODED = re.compile("[\ud800-\udfff]")
"""Finds the lone surrogates that stand for undecodable bytes, by which only their record is rejected."""
codecs.register_error("yunmo_mark", lambda error: ("\udc80", error.end))  # `surrogateescape` fails on UTF-16

START_CHARACTERS = 1 << 16
"""How much of a file's text can be looked at before it is read."""
_COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd")


def format_suffix(path: Path) -> str:
    """The extension that names a file's format, in lower case: `.csv` for `a.CSV` and for `a.csv.gz`."""
    return Path(path.stem if path.suffix.lower() in _COMPRESSED_SUFFIXES else path.name).suffix.lower()


class TextStream:
    """A file's text, decompressed and decoded, with every line ending turned into a newline. It never seeks.

    Args:
        path: The file's name. If that says it is compressed or Parquet, and it is not, `OSError` is raised.
        file: The open file, at its beginning.
    """

    def __init__(self, path: Path, file: "io.BufferedReader[Any]") -> None:
        stream: Any = file
        magic = file.peek(4)[:4]
        if magic[:2] == b"\x1f\x8b":
            stream = gzip.GzipFile(fileobj=file)
        elif magic == b"\x28\xb5\x2f\xfd" or magic[1:] == b"\x2a\x4d\x18":  # a zstd frame, or a skippable one
            stream = io.BufferedReader(_Zstandard(file), 1 << 20)
        elif path.suffix.lower() in (*_COMPRESSED_SUFFIXES, ".parquet") and magic:
            raise OSError(f"it is not the {path.suffix} file that its name says")
        self._rest = io.TextIOWrapper(stream, encoding_of(stream.peek(512)[:512]), errors="yunmo_mark")
        self.start = self._rest.read(START_CHARACTERS)
        """The beginning of the text, which tells its format. `read` and `readline` return it too."""
        self._unread_start = io.StringIO(self.start)

    def read(self, size: int) -> str:
        """The next `size` characters, or all that are left."""
        text = self._unread_start.read(size)
        return text + self._rest.read(size - len(text))

    def readline(self, size: int) -> str:
        """The next line with its newline, or its first `size` characters."""
        line = self._unread_start.readline(size)
        return line if line.endswith("\n") else line + self._rest.readline(size - len(line))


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
