"""Checking and writing Megatron's indexed datasets, and the `PREFIX.yunmo.json` that describes each.

Megatron's builder imports torch and keeps every document's length in memory. Here memory does not grow with the data.
"""

from __future__ import annotations

import json
import os
import shutil
import struct
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from yunmo_megatron.config.files import staging_folder
from yunmo_megatron.errors import ConfigError

if TYPE_CHECKING:
    import numpy as np

DATASET_FORMAT = "yunmo-dataset-v1"
_MAGIC = b"MMIDIDX\x00\x00"
_HEADER = struct.Struct("<9sQBQQ")
"""The magic bytes, the version, the token dtype's code, and the numbers of sequences and document boundaries."""
_DTYPES = {1: "u1", 2: "i1", 3: "i2", 4: "i4", 5: "i8", 6: "f8", 7: "f4", 8: "u2"}
"""NumPy's name for each dtype code."""
_TOKEN_BYTES = {code: int(name[1]) for code, name in _DTYPES.items()}
_DTYPE_CODES = {"uint16": 8, "int32": 4}


class Header(NamedTuple):
    dtype: str
    sequences: int


def read_header(prefix: Path) -> Header:
    """That of a dataset which `check_dataset` has passed."""
    with Path(f"{prefix}.idx").open("rb") as file:
        _, _, code, sequences, _ = _HEADER.unpack(file.read(_HEADER.size))
    return Header(_DTYPES[code], sequences)


def check_dataset(prefix: Path) -> None:
    """Raise `ConfigError` unless `PREFIX.idx` is a complete index, and `PREFIX.bin` is as long as it says."""
    if prefix.suffix in (".bin", ".idx") and prefix.with_suffix(".idx").exists():
        raise ConfigError(f"A dataset is named without its extension: use {prefix.with_suffix('')}.")
    index, data = Path(f"{prefix}.idx"), Path(f"{prefix}.bin")
    if not index.exists() and (inside := sorted(prefix.glob("*.idx"))):
        raise ConfigError(f"{prefix} is a folder. A dataset is named by its prefix, as in {inside[0].with_suffix('')}.")
    for path in (index, data):
        if not path.is_file():
            raise ConfigError(f"{path} does not exist. `yunmo prepare TEXT... --output {prefix}` makes a dataset.")
    with index.open("rb") as file:
        magic, _, code, sequences, boundaries = _HEADER.unpack(file.read(_HEADER.size).ljust(_HEADER.size, b"\0"))
        if (
            magic != _MAGIC
            or code not in _TOKEN_BYTES
            or index.stat().st_size < _HEADER.size + 12 * sequences + 8 * boundaries
        ):
            raise ConfigError(f"{index} is not a whole Megatron index. Copy or prepare the dataset again.")
        if sequences == 0:
            raise ConfigError(f"The dataset {prefix} is empty.")
        (length,) = struct.unpack("<i", os.pread(file.fileno(), 4, _HEADER.size + 4 * (sequences - 1)))
        (offset,) = struct.unpack("<q", os.pread(file.fileno(), 8, _HEADER.size + 12 * sequences - 8))
    if (size := data.stat().st_size) < (needed := offset + length * _TOKEN_BYTES[code]):
        raise ConfigError(f"{data} has {size} bytes, and its index needs {needed}. Copy or prepare the dataset again.")


def read_description(prefix: Path) -> dict[str, Any] | None:
    """The contents of `PREFIX.yunmo.json`, or None for a dataset that another tool wrote.

    Its `tokenizer` is the tokenizer's record, plus `files`: the folder with the dataset's copy of it, or None.
    """
    path = Path(f"{prefix}.yunmo.json")
    if not path.exists():
        return None
    try:
        description = json.loads(path.read_bytes())
        if description["format"] != DATASET_FORMAT:
            raise ValueError(f"its format is {description['format']}, and this release reads {DATASET_FORMAT}")
        record = {key: description["tokenizer"][key] for key in ("name", "fingerprint", "vocab_size", "eod")}
    except (ValueError, KeyError, TypeError) as error:
        raise ConfigError(f"Cannot read {path}: {error!r}. Prepare the dataset again.") from None
    files = Path(f"{prefix}.tokenizer")
    return description | {"tokenizer": record | {"files": str(files.resolve()) if files.is_dir() else None}}


class DatasetWriter:
    """Writes a dataset's files into a temporary folder. Get one from `dataset_writer`, which moves them into place.

    Args:
        folder: The temporary folder.
        vocab_size: Decides whether tokens are stored in 16 or 32 bits.
    """

    def __init__(self, folder: Path, vocab_size: int) -> None:
        self.folder, self.dtype = folder, "uint16" if vocab_size <= 1 << 16 else "int32"
        self.documents = self.tokens = 0
        self._data, self._lengths = (folder / "bin").open("wb"), (folder / "lengths").open("w+b")

    def add(self, tokens: np.ndarray[Any, Any], lengths: np.ndarray[Any, Any]) -> None:
        """Append documents.

        Args:
            tokens: `[sum(lengths)]`, the documents' token ids, concatenated.
            lengths: `[documents]`, each one's length in tokens.
        """
        self._data.write(tokens.astype(self.dtype, copy=False).data)
        self._lengths.write(lengths.astype("<i4").data)
        self.documents, self.tokens = self.documents + len(lengths), self.tokens + len(tokens)

    def finish(self, description: dict[str, Any]) -> None:
        """Write the index, and `description` with the counts added. Call it once, after the last `add`."""
        import numpy as np

        block, code = 1 << 18, _DTYPE_CODES[self.dtype]
        with (self.folder / "idx").open("wb") as index:
            index.write(_HEADER.pack(_MAGIC, 1, code, self.documents, self.documents + 1))
            self._lengths.seek(0)
            shutil.copyfileobj(self._lengths, index)
            self._lengths.seek(0)
            offset = 0
            while raw := self._lengths.read(4 * block):
                sizes = np.frombuffer(raw, "<i4").astype("<i8") * _TOKEN_BYTES[code]
                index.write((offset + sizes.cumsum() - sizes).data)
                offset += int(sizes.sum())
            for start in range(0, self.documents + 1, block):
                index.write(np.arange(start, min(start + block, self.documents + 1), dtype="<i8").data)
            for file in (index, self._data):
                file.flush()
                os.fsync(file.fileno())
        counts = {"format": DATASET_FORMAT, "documents": self.documents, "tokens": self.tokens}
        (self.folder / "yunmo.json").write_text(json.dumps(counts | description, indent=1) + "\n")

    def close(self) -> None:
        with self._lengths:
            self._data.close()


@contextmanager
def dataset_writer(prefix: Path, vocab_size: int) -> Iterator[DatasetWriter]:
    """A writer whose dataset replaces the one at `prefix` when the block ends. If it raises, nothing is replaced.

    Args:
        prefix: The dataset's path, without `.bin` or `.idx`.
        vocab_size: One more than the largest token id.
    """
    with staging_folder(prefix) as staging:
        with closing(DatasetWriter(staging, vocab_size)) as writer:
            yield writer
        # The old index is removed first and the new one arrives last, so an index never describes the wrong data.
        Path(f"{prefix}.idx").unlink(missing_ok=True)
        shutil.rmtree(f"{prefix}.tokenizer", ignore_errors=True)
        for extension in ("bin", "tokenizer", "yunmo.json", "idx"):
            if (staging / extension).exists():
                (staging / extension).replace(f"{prefix}.{extension}")
