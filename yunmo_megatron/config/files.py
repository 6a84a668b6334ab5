"""The cache folder, the encoding of a corpus file, and atomic writes of files and folders."""

import codecs
import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from yunmo_megatron.errors import ConfigError

_BYTE_ORDER_MARKS = (  # UTF-32's mark begins with UTF-16's, so it comes first
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def cache_directory() -> Path:
    """`$YUNMO_CACHE_DIR`, or else `yunmo` in the user's cache folder. It may not exist yet."""
    default = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "yunmo"
    return Path(os.environ.get("YUNMO_CACHE_DIR") or default)


def encoding_of(start: bytes) -> str:
    """The codec of a corpus file, from its first 512 bytes: by its byte-order mark or UTF-16's zeros, else UTF-8.

    For JSON or YAML, call `json.detect_encoding` instead. That needs a mark or an ASCII first character, which
    prose may lack.
    """
    for mark, encoding in _BYTE_ORDER_MARKS:
        if start.startswith(mark):
            return encoding
    even, odd = start[0:512:2], start[1:512:2]
    for zeros, others, encoding in ((odd, even, "utf-16-le"), (even, odd, "utf-16-be")):
        if zeros and zeros.count(0) > len(zeros) // 2 and others.count(0) <= zeros.count(0) // 8:
            return encoding
    return "utf-8-sig"


@contextmanager
def staging_folder(path: Path) -> Iterator[Path]:
    """A hidden temporary folder beside `path`, so that what is written there can be renamed to `path` atomically."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=f".{path.name}.", suffix=".partial", dir=path.parent) as name:
        yield Path(name)


def replace_text(path: Path, text: str) -> None:
    """Write `text` to `path` atomically, as UTF-8. Even after a crash, the file has the old content or the new."""
    with staging_folder(path) as staging:
        with (staging / path.name).open("w", encoding="utf-8") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        (staging / path.name).replace(path)


@contextmanager
def whole_folder(path: Path) -> Iterator[Path]:
    """Create a folder atomically: yields an empty one, which is renamed to `path` if the block raises nothing.

    Raises `ConfigError` if `path` is anything but absent or an empty folder, or cannot be written.
    """
    if path.exists() and (not path.is_dir() or any(path.iterdir())):
        raise ConfigError(f"{path} exists and is not an empty folder. Remove it, or choose another --output.")
    try:
        with staging_folder(path.resolve()) as staging:
            (folder := staging / "content").mkdir()  # unlike `staging`, it has the permissions that the umask gives
            yield folder
            folder.replace(path.resolve())
    except OSError as error:
        raise ConfigError(f"Cannot write {path}: {error}. Nothing was written.") from None
