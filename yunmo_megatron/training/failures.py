"""Turning whatever ended a run into one message and an exit status."""

import traceback
from pathlib import Path

from yunmo_megatron.errors import YunmoError
from yunmo_megatron.training.plan import Plan


def describe_failure(error: BaseException, plan: Plan, rank: int, log: Path | None) -> tuple[str, int]:
    import torch

    if isinstance(error, YunmoError):
        return f"error: {error}", error.exit_status
    where = f" Its log is {log}." if log else ""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        from yunmo_megatron.training.remedies import memory_remedies

        remedies = "".join(f"\n  {remedy}" for remedy in memory_remedies(plan))
        cause = ". ".join(str(error).split(". ")[:2])
        return (
            f"error: rank {rank} ran out of memory ({cause}). These would help; `yunmo plan` shows by how much:{remedies}",
            1,
        )
    frames = traceback.extract_tb(error.__traceback__)
    checking = any(
        frame.name in ("validate_args", "__post_init__", "validate", "check_checkpoint_args") for frame in frames
    )
    if checking and isinstance(error, AssertionError | ValueError | RuntimeError):
        return f"error: Megatron refuses these settings: {str(error) or frames[-1].line}", 2
    return f"{''.join(traceback.format_exception(error))}error: rank {rank} failed, as shown above.{where}", 1
