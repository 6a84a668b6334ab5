"""Making sure that each split that a run will read has data. Megatron loops for ever on one that has none."""

import re
from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from yunmo_megatron.data.indexed import read_header
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.blends import SHARED
from yunmo_megatron.planning.flags import Flags

_SPLITS = "training", "validation", "test"
Span = tuple[float, float] | None
"""The part of a dataset that a split has, as fractions of its documents; None if it has no share."""


def split_shares(flags: Flags) -> list[float]:
    """The numbers in `--split`, for training, validation and test; none without the flag."""
    return [float(share) for share in re.findall(r"[0-9]*\.?[0-9]+", flags.get("split", ""))]


def split_documents(spans: Sequence[Span], documents: int, read: Sequence[bool]) -> list[int]:
    """Each split's number of documents: Megatron's, except that one that is `read` gets one from the largest."""
    counts = [round(span[1] * documents) - round(span[0] * documents) if span else 0 for span in spans]
    for index, span in enumerate(spans):
        if span and read[index] and counts[index] == 0 and max(counts) > 1:
            counts[counts.index(max(counts))] -= 1
            counts[index] = 1
    return counts


def check_set_names(names: Sequence[str], sets: int, *, apart: bool) -> None:
    """`apart` is whether `--multiple-validation-sets` is given."""
    if len(names) != sets or len(set(names)) != sets:
        raise ConfigError(
            f"--validation-set-names {' '.join(names)} must give each validation set a name of its own, and the run "
            f"has {sets}.{'' if apart else ' To keep sets apart, add --multiple-validation-sets.'}"
        )


def check_splits(flags: Flags, blends: Mapping[str, Sequence[Path]]) -> list[str]:
    """Refuse a split that is read and cannot have data. Returns a note for each that has to borrow a document."""
    evaluates = bool(flags.get("eval-iters") or flags.get("full-validation"))
    if blends and not blends.keys() & {SHARED, "train"} and not flags.get("skip-train"):
        raise ConfigError("The run has no training data. Add --train-data-path; or, to evaluate alone, --skip-train.")
    if "train" in blends and evaluates and "valid" not in blends:
        raise ConfigError("The run evaluates, but has no validation data. Add --valid-data-path, or --eval-iters 0.")
    if (names := flags.get("validation-set-names")) and (sets := blends.get("valid", blends.get(SHARED))):
        apart = "multiple-validation-sets" in flags
        check_set_names(names, len(sets) if apart else 1, apart=apart)
    if "split" not in flags or "train" in blends:
        return []
    shares = split_shares(flags)
    if not (len(shares) <= 3 and any(shares)):
        raise ConfigError(f"--split takes the shares of training, validation and test, as in 98,2,0: {flags['split']}")
    edges = [0.0, *accumulate(share / sum(shares) for share in [*shares, 0, 0][:3])]
    spans = [(start, stop) if start < stop else None for start, stop in pairwise(edges)]
    read, notes = [not flags.get("skip-train"), evaluates, evaluates and spans[2] is not None], []
    for index, name in ((index, name) for index, name in enumerate(_SPLITS) if read[index]):
        otherwise = "" if name == "training" else ", or set --eval-iters 0"
        if spans[index] is None:
            raise ConfigError(f"--split {flags['split']} sets nothing aside for {name}. Give it a share{otherwise}.")
        for prefix in blends.get(SHARED, ()):
            documents = read_header(prefix).sequences
            if not split_documents(spans, documents, read)[index]:
                raise ConfigError(
                    f"--split divides whole documents, and the {documents} in {prefix} leave none for {name}. Give "
                    f"each split files of its own with --train-data-path and --valid-data-path{otherwise}."
                )
            if not split_documents(spans, documents, [False] * 3)[index]:
                notes.append(f"--split {flags['split']} would leave {name} no document of {prefix}, so it gets one.")
    return notes
