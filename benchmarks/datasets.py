"""Random tokens in documents of chosen lengths. Speed does not depend on what the tokens say."""

import math
import random
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from yunmo_megatron.data.indexed import dataset_writer


def mixed_lengths(rng: random.Random, total: int, longest: int) -> list[int]:
    """Log-uniform from 64 to `longest`: most documents are short, and most tokens are in long ones."""
    lengths: list[int] = []
    while left := total - sum(lengths):
        lengths.append(min(left, round(math.exp(rng.uniform(math.log(64), math.log(longest))))))
    return lengths


def random_dataset(prefix: Path, lengths: Sequence[int], vocabulary: int) -> Path:
    tokenizer = {"name": "random", "fingerprint": "random", "vocab_size": vocabulary, "eod": vocabulary - 1}
    with dataset_writer(prefix, vocabulary) as writer:
        writer.add(np.random.default_rng(0).integers(vocabulary, size=sum(lengths)), np.array(lengths))
        writer.finish({"tokenizer": tokenizer})
    return prefix
