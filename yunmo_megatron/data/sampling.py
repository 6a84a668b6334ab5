"""What can be told about an indexed dataset of any size by reading a megabyte or two of it."""

import hashlib
import os
from pathlib import Path

import numpy as np

from yunmo_megatron.data.indexed import read_header

_BLOCKS, _BLOCK_BYTES = 16, 1 << 16


def fingerprint(prefix: Path) -> str:
    """A hash of the two files' sizes and of blocks spread evenly over them. It is the same for a copy."""
    digest = hashlib.sha256()
    for path in (Path(f"{prefix}.idx"), Path(f"{prefix}.bin")):
        digest.update(b"%d:" % path.stat().st_size + _sample(path))
    return digest.hexdigest()[:16]


def id_range(prefix: Path) -> tuple[int, int]:
    """The smallest and the largest token id in those blocks."""
    raw, dtype = _sample(Path(f"{prefix}.bin")), np.dtype(read_header(prefix).dtype)
    ids = np.frombuffer(raw, dtype, len(raw) // dtype.itemsize)
    return int(ids.min(initial=0)), int(ids.max(initial=0))


def _sample(path: Path) -> bytes:
    size = path.stat().st_size
    if size <= _BLOCKS * _BLOCK_BYTES:
        return path.read_bytes()
    starts = ((size - _BLOCK_BYTES) * block // (_BLOCKS - 1) // 8 * 8 for block in range(_BLOCKS))  # whole tokens
    with path.open("rb") as file:
        return b"".join(os.pread(file.fileno(), _BLOCK_BYTES, start) for start in starts)
