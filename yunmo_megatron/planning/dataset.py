"""Which text a run trains on, and with which tokenizer."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yunmo_megatron.config.files import cache_directory
from yunmo_megatron.data.indexed import check_dataset, read_description
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.blends import blends, prefixes, training_blend_file
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.splits import check_splits
from yunmo_megatron.planning.tokenizer_flags import choose_megatron_tokenizer


def choose_data(plan: Plan, *, prepare: bool = True) -> dict[str, Any] | None:
    """Set the data and tokenizer flags. Returns the tokenizer's record, if the data carries one.

    With `prepare` False the built-in corpus is not made, and the flags are those that it would give for bytes.
    """
    flags, records = plan.flags, []
    named = (
        flags.get("tokenizer-model")
        if flags.get("tokenizer-type", "HuggingFaceTokenizer") == "HuggingFaceTokenizer"
        else None
    )
    if not plan.has_data_source:
        from yunmo_megatron.data.builtin import builtin_corpus
        from yunmo_megatron.data.tokenizers import ByteTokenizer

        plan.notes.append("No data flag: training on this Python's standard library and help topics.")
        if prepare:
            plan.chosen["data-path"] = [str(builtin_corpus(named or "bytes"))]
        elif not named:
            records.append(ByteTokenizer().record())
    if datasets := prefixes(plan.final_flags):
        for prefix in datasets:
            check_dataset(prefix)
        records += tokenizer_records(datasets)
        # Megatron names its cached indices by path alone, and would reuse them for a dataset made anew.
        stamps = [(str(p.resolve()), (s := Path(f"{p}.idx").stat()).st_size, s.st_mtime_ns) for p in datasets]
        plan.default(
            "data-cache-path",
            str(cache_directory() / "indices" / hashlib.sha256(repr(stamps).encode()).hexdigest()[:16]),
        )
    if not records:
        if choose_megatron_tokenizer(plan, records):
            return None
        if named and "vocab-size" not in flags:
            plan.default("tokenizer-type", "HuggingFaceTokenizer")
        elif "tokenizer-type" not in flags:
            if "mock-data" in flags:
                plan.default("vocab-size", 257)
            elif "vocab-size" not in flags:
                raise ConfigError(
                    "This dataset does not say how it was tokenized. Give --vocab-size, or Megatron's "
                    "--tokenizer-type and --tokenizer-model."
                )
            plan.default("tokenizer-type", "NullTokenizer")
        return None
    record = records[0]
    for other in records:
        if other["fingerprint"] != record["fingerprint"]:
            raise ConfigError(
                f"{record['dataset']} has the tokenizer {record['name']}, but {other['dataset']} has "
                f"{other['name']}. Prepare both with the same one."
            )
    if choose_megatron_tokenizer(plan, records):
        return record
    _check_tokenizer_flags(plan, record, named)
    # The text is tokenized already, so training needs only the vocabulary's size and its end-of-document id.
    plan.chosen |= {"tokenizer-type": "NullTokenizer", "tokenizer-model": None, "null-tokenizer-eod-id": record["eod"]}
    plan.default("vocab-size", record["vocab_size"])
    return record


def tokenizer_records(datasets: Sequence[Path]) -> list[dict[str, Any]]:
    """The tokenizer of each of these datasets that says which it was prepared with."""
    described = {prefix: read_description(prefix) for prefix in datasets}
    return [own["tokenizer"] | {"dataset": str(prefix)} for prefix, own in described.items() if own]


def check_data(plan: Plan) -> None:
    """Refuse an empty split, and token ids that the model has no row for, as far as a sample of the data shows them."""
    from yunmo_megatron.data.sampling import id_range

    flags = plan.final_flags
    plan.notes += check_splits(flags, blends(flags))
    known = flags.get("tokenizer-type") == "NullTokenizer"  # any other tokenizer tells its size only to Megatron
    for prefix in prefixes(flags):
        check_ids(f"The dataset {prefix}", *id_range(prefix), flags.get("vocab-size") if known else None)


def check_ids(source: str, smallest: int, largest: int, vocabulary: int | None) -> None:
    if smallest < 0:
        raise ConfigError(
            f"{source} holds a negative token id. Prepare it again, without padding and in a type that is wide enough."
        )
    if vocabulary and largest >= vocabulary:
        raise ConfigError(
            f"{source} holds token id {largest}, but the vocabulary has {vocabulary} entries. "
            "Set --vocab-size, or the tokenizer, to those that the data was made with."
        )


def fingerprints(plan: Plan) -> dict[str, str]:
    """A cheap hash of each indexed dataset that the flags name, and of the training blend's file, by their paths.

    The paths are as typed, since the same command may find other data from another working directory.
    """
    from yunmo_megatron.data.sampling import fingerprint

    present = (p for p in prefixes(plan.final_flags) if all(Path(f"{p}.{kind}").is_file() for kind in ("idx", "bin")))
    found = {str(prefix): fingerprint(prefix) for prefix in present}
    if listed := training_blend_file(plan.final_flags):
        path, words = listed
        contents = [found.get(str(Path(word)), word) if isinstance(word, str) else word for word in words]
        found[str(path)] = hashlib.sha256(repr(contents).encode()).hexdigest()[:16]
    return found


def _check_tokenizer_flags(plan: Plan, record: dict[str, Any], named: str | None) -> None:
    made_with = f"{record.get('dataset', 'The data')} was prepared with the tokenizer {record['name']}"
    if plan.flags.get("vocab-size", record["vocab_size"]) < record["vocab_size"]:
        raise ConfigError(
            f"{made_with}, of {record['vocab_size']} tokens; --vocab-size {plan.flags['vocab-size']} is too small."
        )
    if named:
        from yunmo_megatron.data.tokenizers import load_tokenizer

        if load_tokenizer(named).record()["fingerprint"] != record["fingerprint"]:
            raise ConfigError(f"{made_with}, which is not {named}. Prepare it again with --tokenizer {named}.")
