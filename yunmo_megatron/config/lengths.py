"""A schedule of sequence lengths: `1:1024,500:4096` is 1,024 tokens from step 1 and 4,096 from step 500."""

import re


def parse_lengths(text: str) -> dict[int, int]:
    """First step to length, in rising order of steps."""
    schedule: dict[int, int] = {}
    for item in text.split(",") if text else []:
        match = re.fullmatch(r"\s*([1-9][0-9]*):([1-9][0-9]*)\s*", item)
        if not match or int(match[1]) <= max(schedule, default=0):
            raise ValueError(f"'{item}' is not STEP:TOKENS with a later step than the last, as in 1:1024,500:4096")
        schedule[int(match[1])] = int(match[2])
    return schedule


def length_at(schedule: dict[int, int], step: int, default: int) -> int:
    return next((tokens for first, tokens in reversed(schedule.items()) if first <= step), default)
