"""The sets that a run evaluates on: their names, and the result for each."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import Literal

SplitName = Literal["validation", "test"]
_MAX_JOINED = 3


@dataclass(frozen=True)
class SetLoss:
    name: str
    loss: float
    """The mean over `tokens`, in nats."""
    tokens: int

    @property
    def perplexity(self) -> float:
        return math.inf if self.loss > 700 else math.exp(self.loss)


def names_of(prefixes: Sequence[str]) -> list[str]:
    """A different name for each dataset: as few of the last parts of the paths as tell them apart."""
    paths = [PurePosixPath(prefix).parts for prefix in prefixes]
    names = []
    for index, path in enumerate(paths):
        others = [other for other in paths if other != path]
        depth = next(n for n in range(1, len(path) + 2) if all(other[-n:] != path[-n:] for other in others))
        repeats = paths[:index].count(path)
        names.append(str(PurePosixPath(*path[-depth:])) + f"-{repeats + 1}" * bool(repeats))
    return names


def name_of_blend(prefixes: Sequence[str]) -> str:
    """The name of one set that mixes these datasets."""
    return "+".join(names_of(prefixes)) if len(prefixes) <= _MAX_JOINED else "blend"
