"""The built-in corpus, which needs no download: the running Python's standard-library source and help topics."""

import logging
import platform
import sysconfig
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from filelock import FileLock

from yunmo_megatron.config.files import cache_directory
from yunmo_megatron.data.indexed import check_dataset, read_description
from yunmo_megatron.data.prepare import write_dataset
from yunmo_megatron.data.tokenizers import load_tokenizer
from yunmo_megatron.errors import ConfigError

# These are absent from some builds, or are not part of the standard library. `encodings` is mostly tables.
_LEFT_OUT = ("site-packages", "dist-packages", "test", "idlelib", "tkinter", "turtledemo", "lib2to3", "ensurepip")
_LEFT_OUT_PREFIXES = ("config-", "_sysconfigdata", "sitecustomize", "encodings", "pydoc_data", "__pycache__")


def builtin_documents() -> Iterator[str]:
    """Each help topic and then each source file, in a fixed order."""
    from pydoc_data.topics import topics

    yield from (topics[name] for name in sorted(topics))
    root = Path(sysconfig.get_path("stdlib"))
    for top in sorted(root.iterdir()):
        if top.name not in _LEFT_OUT and not top.name.startswith(_LEFT_OUT_PREFIXES):
            files = sorted(top.rglob("*.py")) if top.is_dir() else [top] * (top.suffix == ".py")
            yield from filter(str.strip, (file.read_text("utf-8", errors="replace") for file in files))


def builtin_corpus(tokenizer_name: str = "bytes") -> Path:
    """The prefix of the built-in corpus as a dataset in the cache. The first process that needs it tokenizes it.

    Args:
        tokenizer_name: As for `load_tokenizer`.
    """
    tokenizer = load_tokenizer(tokenizer_name)
    folder = cache_directory() / "corpora"
    record = tokenizer.record()
    # Checkpoints record this path. Under another name, or with the files replaced, their runs could not resume.
    prefix = folder / f"python-{platform.python_version()}-{record['fingerprint'][:12]}-v1"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with FileLock(folder / ".lock"):
            if not Path(f"{prefix}.idx").exists():
                write_dataset(builtin_documents(), prefix, tokenizer)
    except OSError as error:
        raise ConfigError(
            f"Cannot write to {folder}: {error.strerror}. Set YUNMO_CACHE_DIR to another folder."
        ) from None
    if _ends_twice(prefix, record["eod"]):
        logging.getLogger(__name__).warning(
            "The cached built-in corpus ends each document in two end tokens. It is kept so that runs on it resume "
            f"unchanged. If you have none to resume, delete {prefix}.idx, and it is made again with one."
        )
    return prefix


def _ends_twice(prefix: Path, eod: int) -> bool:
    """Whether a dataset's last two tokens are both `eod`."""
    check_dataset(prefix)
    data, description = Path(f"{prefix}.bin"), read_description(prefix)
    if description is None:
        return False
    token_bytes = data.stat().st_size // description["tokens"]
    return np.memmap(data, f"<u{token_bytes}", "r")[-2:].tolist() == [eod, eod]
