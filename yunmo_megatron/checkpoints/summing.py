"""A file that takes its own size and checksum as it is written, so that nobody has to read it again."""

import io
import zlib
from collections.abc import Buffer
from typing import IO

from yunmo_megatron.checkpoints.files import FileEntry


class SummingWriter(io.RawIOBase):
    """Passes writes on to the empty `file`, which stays open. It cannot seek, so the sum is that of the content."""

    def __init__(self, file: IO[bytes]) -> None:
        self.file, self.entry = file, FileEntry(bytes=0, crc32=0)
        self.error: OSError | None = None

    def writable(self) -> bool:
        return True

    def write(self, data: Buffer) -> int:
        try:
            count = self.file.write(data)
        except OSError as error:
            self.error = error
            raise
        self.entry["bytes"] += count
        self.entry["crc32"] = zlib.crc32(data, self.entry["crc32"])
        return count

    def tell(self) -> int:
        return self.entry["bytes"]

    def fileno(self) -> int:
        """It is asked for in order to sync the file, which reaches only what has left Python's buffer."""
        self.file.flush()
        return self.file.fileno()
