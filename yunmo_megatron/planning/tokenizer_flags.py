"""Megatron's tokenizer flags. The text is tokenized already, so a run needs only the vocabulary's size and its EOD."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.plan import Plan

_MODEL_IS_A_FILE = "SentencePieceTokenizer", "GPTSentencePieceTokenizer", "Llama2Tokenizer", "TikTokenizer"
_END = "<|endoftext|>"


def choose_megatron_tokenizer(plan: Plan, records: Sequence[Mapping[str, Any]]) -> bool:
    """Check the files of a tokenizer that is not loaded by a Hugging Face name. Returns whether the flags name one.

    Args:
        records: The tokenizers that the datasets say they were prepared with.
    """
    flags = plan.flags
    kind = flags.get("tokenizer-type", "GPT2BPETokenizer" if {"vocab-file", "merge-file"} <= flags.keys() else None)
    if kind in (None, "NullTokenizer", "HuggingFaceTokenizer"):
        return False
    if kind in _MODEL_IS_A_FILE and "tokenizer-model" not in flags:
        raise ConfigError(f"--tokenizer-type {kind} needs its file, as --tokenizer-model.")
    for flag in ["tokenizer-model"] if kind in _MODEL_IS_A_FILE else ["vocab-file", "merge-file"]:
        if flag in flags and not Path(flags[flag]).is_file():
            raise ConfigError(f"--{flag} {flags[flag]} does not exist.")
    plan.default("tokenizer-type", kind)
    if kind == "GPT2BPETokenizer" and "vocab-file" in flags and "tokenizer-special-tokens" not in flags:
        size, end = _gpt2_vocabulary(Path(flags["vocab-file"]))  # Megatron would fetch GPT-2's from the hub
        check_against_records(records, f"--vocab-file {flags['vocab-file']}", size, end)
        plan.chosen |= {"tokenizer-type": "NullTokenizer", "null-tokenizer-eod-id": end}
        plan.chosen |= {"vocab-size": max(size, flags.get("vocab-size", 0)), "vocab-file": None, "merge-file": None}
    return True


def check_against_records(records: Sequence[Mapping[str, Any]], tokenizer: str, size: int, end: int) -> None:
    """Refuse a tokenizer of `size` tokens, whose EOD is `end`, if a dataset was plainly prepared with another."""
    for record in records:
        if record["vocab_size"] > size or record["eod"] != end:
            raise ConfigError(
                f"{record.get('dataset', 'The data')} was prepared with the tokenizer {record['name']}, which has "
                f"{record['vocab_size']} tokens and ends a document with {record['eod']}. {tokenizer} has {size}, and "
                f"ends it with {end}. Drop the tokenizer flags, or prepare the data again."
            )


def _gpt2_vocabulary(path: Path) -> tuple[int, int]:
    try:
        ids = json.loads(path.read_bytes())
        size = max(ids.values()) + 1
        return size + (_END not in ids), ids.get(_END, size)
    except (ValueError, AttributeError, TypeError):
        raise ConfigError(f"--vocab-file {path} is not a JSON object from tokens to ids, as GPT-2's is.") from None
