"""A global batch size that changes during the run: Megatron's step schedule, and the linear ramp that it replaced."""

import re
from collections.abc import Mapping
from typing import Any

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.flags import Flags

_SCHEDULE, _RAMP = "step-batch-size-schedule", "rampup-batch-size"
_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9, "T": 10**12}
_MOST_STEPS = 5000
"""More would not fit in one of Megatron's arguments."""


def batch_schedule(flags: Mapping[str, Any]) -> dict[int, int]:
    """The global batch size from each number of consumed samples on; empty if it never changes."""
    if _SCHEDULE in flags and _RAMP in flags:
        raise ConfigError(f"--{_SCHEDULE} and --{_RAMP} both set the batch size. Drop one of the two.")
    if _RAMP in flags:
        return _ramp(flags[_RAMP], flags.get("global-batch-size"))
    return _steps(flags[_SCHEDULE], flags.get("seq-length") or 1) if _SCHEDULE in flags else {}


def schedule_flags(flags: Mapping[str, Any]) -> Flags:
    """The flags that give Megatron the run's schedule, if it has one; None takes a flag out."""
    if not (schedule := batch_schedule(flags)):
        return {}
    chosen: Flags = {"global-batch-size": None, _RAMP: None}
    if _RAMP in flags:
        chosen[_SCHEDULE] = " ".join(f"{samples * flags['seq-length']}:{size}" for samples, size in schedule.items())
    if "global-batch-size" in flags and "eval-global-batch-size" not in flags:
        chosen["eval-global-batch-size"] = flags["global-batch-size"]
    return chosen


def _ramp(values: object, final: int | None) -> dict[int, int]:
    if not (isinstance(values, list) and len(values) == 3 and min(values[:2]) > 0 and values[2] >= 0 and final):
        raise ConfigError(
            f"--{_RAMP} takes the first batch size, the increment and the samples that the ramp lasts, and needs "
            "--global-batch-size, at which it ends."
        )
    first, increment, samples = values
    steps, rest = divmod(final - first, increment)
    if rest or not 0 <= steps <= _MOST_STEPS:
        raise ConfigError(
            f"--{_RAMP} cannot get from {first} to --global-batch-size {final} in at most {_MOST_STEPS} increments "
            f"of {increment}."
        )
    return {-(-step * samples // max(steps, 1)): first + step * increment for step in range(steps + 1)}


def _steps(text: str, sequence_length: int) -> dict[int, int]:
    try:
        pairs = [[_number(part) for part in entry.split(":")] for entry in text.replace(",", " ").split()]
        schedule = dict(sorted((tokens // sequence_length, size) for tokens, size in pairs))
        if min(schedule) != 0 or len(schedule) < len(pairs) or min(schedule.values()) < 1:
            raise ValueError
    except (ValueError, OverflowError):
        raise ConfigError(
            f"--{_SCHEDULE} takes TOKENS:SIZE pairs that start at 0 and are at least one sample apart, as in "
            f"'0:256 10B:512'. Got '{text:.80}'."
        ) from None
    if list(schedule.values()) != sorted(schedule.values()):
        raise ConfigError(f"--{_SCHEDULE} may not lower the batch size. Got '{text:.80}'.")
    return schedule


def _number(word: str) -> int:
    digits, suffix = re.findall(r"(.*?)([KMBT]?)$", word.upper())[0]
    return int(float(digits) * _FACTORS[suffix])
