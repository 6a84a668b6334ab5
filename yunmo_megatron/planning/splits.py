"""Whether each split that a run will read has any data. Megatron loops for ever on one that has none."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise
from pathlib import Path

from yunmo_megatron.data.indexed import read_header
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.flags import Flags

_SPLITS = "training", "validation", "test"
_OWN_FILES = "give each split files of its own with --train-data-path and --valid-data-path"


def check_splits(flags: Flags, blend: Sequence[Path]) -> None:
    """`flags` are the run's final ones, and `blend` the datasets of `--data-path`, which `--split` divides."""
    evaluates = bool(flags.get("eval-iters") or flags.get("full-validation"))
    if "train-data-path" in flags and evaluates and "valid-data-path" not in flags:
        raise ConfigError("The run evaluates, but has no validation data. Add --valid-data-path, or --eval-iters 0.")
    if "split" not in flags:
        return
    shares = [float(share) for share in re.findall(r"[0-9]*\.?[0-9]+", flags["split"])]
    if not (len(shares) <= 3 and any(shares)):
        raise ConfigError(f"--split takes the shares of training, validation and test, as in 98,2,0: {flags['split']}")
    edges = [0.0, *accumulate(share / sum(shares) for share in [*shares, 0, 0][:3])]
    read = {"training": not flags.get("skip-train"), "validation": evaluates, "test": evaluates and sum(shares[2:]) > 0}
    for name, (start, stop) in zip(_SPLITS, pairwise(edges), strict=True):
        otherwise = "" if name == "training" else ", or set --eval-iters 0"
        if read[name] and start == stop:
            raise ConfigError(f"--split {flags['split']} sets nothing aside for {name}. Give it a share{otherwise}.")
        for prefix in blend if read[name] else ():
            documents = read_header(prefix).sequences
            if round(start * documents) == round(stop * documents):
                raise ConfigError(
                    f"--split {flags['split']} leaves {name} none of the {documents} document{'s' * (documents > 1)} "
                    f"in {prefix}: it splits by whole documents. Change the shares, or {_OWN_FILES}{otherwise}."
                )
