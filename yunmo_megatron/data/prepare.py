"""Tokenizing a stream of documents into a dataset."""

from collections import deque
from collections.abc import Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path

from yunmo_megatron.data.indexed import dataset_writer
from yunmo_megatron.data.tokenizers import Encoded, Tokenizer
from yunmo_megatron.errors import ConfigError

_BATCH_CHARACTERS = 1 << 21
_BATCHES_IN_FLIGHT = 2
"""The tokenizer spreads a batch over all cores; a second batch keeps them busy while Python reads and writes."""


def write_dataset(documents: Iterable[str], prefix: Path, tokenizer: Tokenizer) -> tuple[int, int]:
    """Tokenize documents into `PREFIX.bin` and `PREFIX.idx`, and record the tokenizer beside them.

    Args:
        documents: The texts. Only a few batches of them are in memory at a time.
        prefix: The dataset's path, without an extension.
        tokenizer: As `load_tokenizer` returns it.

    Returns:
        The numbers of documents and of tokens, end-of-document tokens included.
    """
    record = tokenizer.record()
    with dataset_writer(prefix, record["vocab_size"]) as writer, ThreadPoolExecutor(_BATCHES_IN_FLIGHT) as pool:
        pending: deque[Future[Encoded]] = deque()
        for batch in _batches(documents):
            pending.append(pool.submit(tokenizer.encode, batch))
            if len(pending) > _BATCHES_IN_FLIGHT:
                writer.add(*pending.popleft().result())
        for future in pending:
            writer.add(*future.result())
        if not writer.documents:
            raise ConfigError("The input holds no text, so no dataset was written.")
        if record["name"] != "bytes":
            tokenizer.save(writer.folder / "tokenizer")
        writer.finish({"tokenizer": record})
    return writer.documents, writer.tokens


def _batches(documents: Iterable[str]) -> Iterator[list[str]]:
    batch, size = [], 0
    for document in documents:
        batch.append(document)
        size += len(document) + 64  # each document has a fixed cost in memory, which matters if they are tiny
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch
