"""A dataset of random tokens in short documents, so that every sample has document edges and ids of all shards."""

from pathlib import Path

from yunmo_megatron.config.files import cache_directory
from yunmo_megatron.data.indexed import dataset_writer
from yunmo_megatron.verification.plain import DATA_FLAGS, TOKENIZER_FLAGS
from yunmo_megatron.verification.setups import Setup

_SAMPLES = 64


def on_random_documents(job: Setup, vocabulary: int) -> Setup:
    """The job with this dataset in place of its own data and tokenizer. `provide_documents` writes it."""
    data = {"data-path": [str(_prefix(vocabulary, job.flags["seq-length"]))], "split": "100,0,0"}
    tokenizer = {"tokenizer-type": "NullTokenizer", "vocab-size": vocabulary, "null-tokenizer-eod-id": vocabulary - 1}
    return job.with_flags(dict.fromkeys((*DATA_FLAGS, *TOKENIZER_FLAGS)) | data | tokenizer)


def provide_documents(job: Setup) -> None:
    """Write the dataset to this node's cache, if the job reads it and it is not there."""
    import numpy as np
    from filelock import FileLock

    vocabulary, length = job.flags.get("vocab-size", 0), job.flags["seq-length"]
    prefix = _prefix(vocabulary, length)
    if job.flags.get("data-path") != [str(prefix)]:
        return
    prefix.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{prefix}.lock"):
        if Path(f"{prefix}.idx").exists():
            return
        generator = np.random.default_rng(0)
        lengths = 1 + (length * generator.random(3 * _SAMPLES) ** 2).astype(np.int64)  # a third of a sample, on average
        tokens = generator.integers(vocabulary - 1, size=lengths.sum())
        tokens[lengths.cumsum() - 1] = vocabulary - 1
        with dataset_writer(prefix, vocabulary) as writer:
            writer.add(tokens, lengths)
            writer.finish({})
            (writer.folder / "yunmo.json").unlink()  # that would name a tokenizer, and none made it


def _prefix(vocabulary: int, length: int) -> Path:
    return cache_directory() / "verify" / f"random-v1-{vocabulary}-{length}"
