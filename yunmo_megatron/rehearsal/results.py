"""What the rehearsal of one rank measures. Nothing here needs torch."""

from collections import Counter
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

Operation = Literal[
    "all_reduce", "all_gather", "reduce_scatter", "all_to_all", "broadcast", "reduce", "send", "receive", "barrier"
]


class Collective(NamedTuple):
    """A kind of call: one operation on one process group."""

    operation: Operation
    group: str
    """The group's description, in lower case."""
    ranks: tuple[int, ...]
    """The global ranks that take part: the group's, or the two ends of a send or a receive."""


@dataclass
class Traffic:
    """The calls of each collective, and the bytes of their whole tensors.

    The whole tensor is an all-gather's output, and the input of every other operation.
    """

    calls: Counter[Collective] = field(default_factory=Counter)
    bytes: Counter[Collective] = field(default_factory=Counter)


@dataclass(kw_only=True)
class Step:
    """One training step of the rehearsed rank."""

    micro_batches: int
    seconds: float = 0.0
    passes_seconds: float = 0.0
    """The part of `seconds` that the micro-batches' forward and backward passes took."""
    traffic: Traffic = field(default_factory=Traffic)


@dataclass(kw_only=True)
class Measurement:
    rank: int
    stage: int = 0
    device_name: str = "CPU"
    steps: list[Step] = field(default_factory=list)
    """The first step compiles kernels and creates the optimizer's state, so only its memory counts."""
    state_bytes: dict[str, int] = field(default_factory=dict)
    """Of the weights, the gradients and the optimizer, after the last step."""
    device_bytes: dict[str, int] = field(default_factory=dict)
    """PyTorch's allocations on a GPU, by the moment or the part of a step; empty on CPU."""
    peak_bytes: int = 0
    """The largest of those; on CPU, `host_peak_bytes`."""
    host_peak_bytes: int = 0
    """The largest resident set of the process."""
