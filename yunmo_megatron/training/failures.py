"""Turning whatever ended a run into one message and an exit status."""

import traceback
from contextlib import suppress
from pathlib import Path

from yunmo_megatron.errors import ConfigError, YunmoError
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.remedies import remedies
from yunmo_megatron.training.meeting import world_size


def describe_failure(error: BaseException, plan: Plan, rank: int, log: Path | None) -> tuple[str, int]:
    import torch

    if isinstance(error, YunmoError):
        return f"error: {error}", error.exit_status
    where = f" Its log is {log}." if log else ""
    if isinstance(error, torch.OutOfMemoryError | MemoryError) or "can't allocate memory" in str(error):
        cause = ". ".join(str(error).split(". ")[:2])
        return f"error: rank {rank} ran out of memory ({cause}). These would help:{_memory_advice(plan)}", 1
    if isinstance(error, StopIteration):
        return f"error: a data loader of rank {rank} has run out. Give it more data, or shorten the run.{where}", 1
    frames = traceback.extract_tb(error.__traceback__)
    checks = "validate_args", "__post_init__", "validate", "check_checkpoint_args"
    checking = bool(frames) and "/megatron/" in frames[-1].filename and any(frame.name in checks for frame in frames)
    if checking and isinstance(error, AssertionError | ValueError | RuntimeError):
        return f"error: Megatron refuses these settings: {str(error) or frames[-1].line}", 2
    return f"{''.join(traceback.format_exception(error))}error: rank {rank} failed, as shown above.{where}", 1


def _memory_advice(plan: Plan) -> str:
    lines = []
    with suppress(ConfigError):  # under `yunmo run` the flags are the script's, so there is nothing to estimate from
        lines = [f"{words}  (about {gib:.1f} GiB with the lines above)" for words, gib in remedies(plan, world_size())]
    lines.append("a smaller --micro-batch-size or --seq-length, or more GPUs; `yunmo plan` estimates the memory")
    return "".join(f"\n  {line}" for line in lines)
