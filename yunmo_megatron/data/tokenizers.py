"""Tokenizers: plain bytes, or any of Hugging Face's. Each document ends in one end-of-document token."""

import functools
import hashlib
import json
from collections.abc import Sequence
from itertools import chain
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from yunmo_megatron.errors import ConfigError

_PROBE = " Fingerprint:\tIt's 12345 été,\n\n  你好!"
Encoded = tuple[np.ndarray[Any, Any], np.ndarray[Any, Any]]
"""The documents' token ids, concatenated, as `[tokens]`; and each document's length in tokens, as `[documents]`."""


class Tokenizer(Protocol):
    """What preparing a dataset and exporting a model need from a tokenizer."""

    def record(self) -> dict[str, Any]:
        """Its `name`, `vocab_size`, `eod` (the end-of-document id), and a `fingerprint` that equivalent ones share."""

    def encode(self, texts: Sequence[str]) -> Encoded:
        """Tokenize each text, and end it in exactly one end-of-document token. A text of only that is left out."""

    def save(self, folder: Path) -> None:
        """Write it to `folder` as files that `AutoTokenizer` loads."""


def _append_eod(tokens: np.ndarray[Any, Any], lengths: Sequence[int], eod: int) -> Encoded:
    return np.insert(tokens.astype(np.int32), np.cumsum(lengths), eod), np.array(lengths) + 1


def _cut_after_end(text: str, end: str) -> str | None:
    """Cut a text that closes with `end`, its repeats and white space, after the first `end`. None if that is all."""
    cut, position = len(text), len(text.rstrip())
    while end and text.endswith(end, 0, position):
        cut, position = position, position - len(end)
        while position and text[position - 1].isspace():
            position -= 1
        if not position:
            return None
    return text[:cut]


class ByteTokenizer:
    """UTF-8 bytes are the tokens 0 to 255, and 256 ends a document."""

    def record(self) -> dict[str, Any]:
        return {"name": "bytes", "fingerprint": "bytes", "vocab_size": 257, "eod": 256}

    def encode(self, texts: Sequence[str]) -> Encoded:
        parts = [text.encode() for text in texts]
        return _append_eod(np.frombuffer(b"".join(parts), np.uint8), list(map(len, parts)), 256)

    def save(self, folder: Path) -> None:
        from tokenizers import Tokenizer, decoders, models
        from transformers import PreTrainedTokenizerFast

        backend = Tokenizer(models.BPE({f"<0x{byte:02X}>": byte for byte in range(256)}, [], byte_fallback=True))
        backend.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])
        PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|endoftext|>").save_pretrained(folder)


class HuggingFaceTokenizer:
    """A tokenizer from the hub or a folder, given by `name`. Its EOS token, or else its separator, ends a document."""

    def __init__(self, name: str) -> None:
        from transformers import AutoTokenizer

        try:
            self.name, self.tokenizer = name, AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            self.tokenizer(_PROBE)  # a setting of the wrong type shows only now
        except Exception as error:  # its loaders' errors share no base class
            raise ConfigError(
                f"Cannot load the tokenizer '{name}': {str(error).splitlines()[0]} Give a Hugging Face model's "
                "name, a folder with its files, or 'bytes'."
            ) from None
        ends = [self.tokenizer.eos_token_id, self.tokenizer.sep_token_id]
        if ends == [None, None]:
            raise ConfigError(f"The tokenizer '{name}' has no end-of-text token to put between documents.")
        self.eod = next(token for token in ends if token is not None)
        self.eod_text = self.tokenizer.convert_ids_to_tokens(self.eod)
        self.backend = getattr(self.tokenizer, "backend_tokenizer", None)
        if self.backend is not None:
            self.backend.no_truncation()
            self.backend.no_padding()

    def record(self) -> dict[str, Any]:
        vocabulary = self.tokenizer.get_vocab()
        probe = self.tokenizer(_PROBE)["input_ids"]
        fingerprint = hashlib.sha256(json.dumps([sorted(vocabulary.items()), probe, self.eod]).encode()).hexdigest()
        bytes_alone = {f"<0x{byte:02X}>": byte for byte in range(256)} | {"<|endoftext|>": 256}
        if vocabulary == bytes_alone and probe == list(_PROBE.encode()):
            fingerprint = "bytes"  # the byte tokenizer, as an exported model carries it
        size = max(vocabulary.values()) + 1
        return {"name": self.name, "fingerprint": fingerprint[:32], "vocab_size": size, "eod": self.eod}

    def encode(self, texts: Sequence[str]) -> Encoded:
        texts = [text for text in (_cut_after_end(text, self.eod_text) for text in texts) if text is not None]
        if not texts:
            return np.empty(0, np.int32), np.empty(0, np.int64)
        if self.backend is None:
            ids = self.tokenizer(texts, verbose=False)["input_ids"]
        else:  # on all cores, and without the offsets that the usual call works out
            ids = [encoding.ids for encoding in self.backend.encode_batch_fast(texts)]
        for document in ids:
            while document and document[-1] == self.eod:  # from the tokenizer's template, or from the text
                document.pop()
        lengths = list(map(len, ids))
        return _append_eod(np.fromiter(chain.from_iterable(ids), np.int32, sum(lengths)), lengths, self.eod)

    def save(self, folder: Path) -> None:
        self.tokenizer.save_pretrained(folder)


@functools.cache
def load_tokenizer(name: str) -> Tokenizer:
    """The tokenizer for `name`: "bytes", a model's name on the Hugging Face hub, or a folder."""
    return ByteTokenizer() if name == "bytes" else HuggingFaceTokenizer(name)
