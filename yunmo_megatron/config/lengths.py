"""A schedule of sequence lengths: `1:1024,500:4096` is 1,024 tokens from step 1 and 4,096 from step 500."""

import re


def parse_lengths(text: str) -> dict[int, int]:
    """Parse `STEP:TOKENS,...` into a map from each length's first step to that length in tokens, ordered by step.

    Empty text gives an empty schedule. Raises `ValueError` for a malformed item, or for steps that do not increase.
    """
    schedule: dict[int, int] = {}
    for item in text.split(",") if text else []:
        match = re.fullmatch(r"\s*([1-9][0-9]*):([1-9][0-9]*)\s*", item)
        if not match or int(match[1]) <= max(schedule, default=0):
            raise ValueError(f"'{item}' is not STEP:TOKENS with a later step than the last, as in 1:1024,500:4096")
        schedule[int(match[1])] = int(match[2])
    return schedule


def length_at(schedule: dict[int, int], step: int, default: int) -> int:
    """The sequence length in tokens at `step`, which counts from 1; `default` before the schedule's first step."""
    return next((tokens for first, tokens in reversed(schedule.items()) if first <= step), default)
