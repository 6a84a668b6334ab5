"""What each rank of a stalled job is doing, and which of them the others wait for."""

import json
import sys
import threading
import traceback
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from types import FrameType
from typing import Any, Literal

import torch
import torch.distributed as dist

_COMPILERS = {"triton": ("compile", "_bench"), "_inductor": ("compile_fx",), "_dynamo": ("compile_inner",)}
"""By a folder on its path, the functions that compile or autotune. Any step that brings a new shape may call them."""
_SAVING = "save_checkpoint", "finish_a_written_save", "check_checkpoint", "roll_back"
_STACK_FRAMES = 6
SlowWork = Literal["compiling", "saving or loading"]


@dataclass(frozen=True, kw_only=True)
class Report:
    stack: str
    last_collective: str
    waits: bool
    """Whether a collective that the rank has started is unfinished."""
    slow_work: SlowWork | None
    in_a_save: bool
    """Also if it only waits there for the others. A rollback's load counts too."""
    overdue: bool
    """False while the step may simply be a long one: the first, or one in which the rank has compiled or saved."""
    broken: bool = False
    """Whether a collective has failed on this rank."""


@dataclass(frozen=True)
class Verdict:
    text: str = ""
    """Empty if there is nothing to say."""
    ends_the_job: bool = False


def slow_work_now() -> SlowWork | None:
    """From the threads' stacks. It is cheap enough to call every second."""
    # No variable may hold this thread's own frame: the cycle would keep the other threads' tensors alive.
    codes = [frame.f_code for top in sys._current_frames().values() for frame, _ in traceback.walk_stack(top)]
    if any(  # the backward pass has a thread of its own
        code.co_name in names and f"/{folder}/" in code.co_filename
        for code in codes
        for folder, names in _COMPILERS.items()
    ):
        return "compiling"
    return "saving or loading" if _is_in_a_save() and not _waits(_collectives()) else None


def report_on_this_rank(*, overdue: bool, broken: bool) -> Report:
    entries = _collectives()
    last = next((entry for entry in entries if not entry["retired"]), entries[-1] if entries else None)
    return Report(
        stack="".join(traceback.format_stack(_main_frame(), _STACK_FRAMES)).rstrip(),
        last_collective=f"{last['profiling_name']} number {last['collective_seq_id']} of {last['process_group'][1]}"
        if last
        else "not recorded",
        waits=_waits(entries),
        slow_work=slow_work_now(),
        in_a_save=_is_in_a_save(),
        overdue=overdue,
        broken=broken,
    )


def _main_frame() -> FrameType:
    return sys._current_frames()[threading.main_thread().ident or 0]


def _is_in_a_save() -> bool:
    return any(frame.f_code.co_name in _SAVING for frame, _ in traceback.walk_stack(_main_frame()))


def _collectives() -> list[dict[str, Any]]:
    """This rank's latest, oldest first, from PyTorch's flight recorder."""
    recorder = torch._C._distributed_c10d
    dump = recorder._dump_nccl_trace_json if dist.get_backend() == "nccl" else recorder._dump_fr_trace_json  # type: ignore[attr-defined]
    return json.loads(dump(True, False)).get("entries", [])


def _waits(entries: Sequence[Mapping[str, Any]]) -> bool:
    """The flight recorder leaves out gloo's sends and receives, so the main thread's line counts too."""
    (top,) = traceback.extract_stack(_main_frame(), 1)
    in_a_call = top.filename.endswith(("/distributed_c10d.py", "/training/waiting.py")) or ".wait()" in (top.line or "")
    return in_a_call or not all(entry["retired"] for entry in entries)


def judge(reports: Mapping[int, Report], ranks: int, host_of: Callable[[int], str]) -> Verdict:
    """Name the rank that has stopped, from the reports of those that answered; or else one that the job waits for."""

    def named(suspects: list[int]) -> str:
        others = f" (and {len(suspects) - 1} more)" * (len(suspects) > 1)
        return f"Rank {suspects[0]} on {host_of(suspects[0])}{others}"

    def goes_on(suspects: list[int], doing: str) -> Verdict:
        return Verdict(f"{named(suspects)} {doing}, so the job goes on. It is at:\n{reports[suspects[0]].stack}")

    if compiling := [rank for rank, report in reports.items() if report.slow_work == "compiling"]:
        return goes_on(compiling, "is compiling")
    if silent := [rank for rank in range(ranks) if rank not in reports]:
        witness = min(reports, key=lambda rank: not reports[rank].waits)
        return Verdict(
            f"{named(silent)} has stopped: it does not answer, so its process is frozen or dead, its host is down or "
            f"its link is cut. The last collective of rank {witness} is {reports[witness].last_collective}.",
            ends_the_job=True,
        )
    if any(report.broken for report in reports.values()):
        return Verdict()
    working = [rank for rank, report in reports.items() if not report.waits]
    if saving := [rank for rank, report in reports.items() if report.slow_work]:
        return goes_on(saving, "is saving or loading")
    if not all(report.overdue for report in reports.values()):
        awaited = 0 < len(working) < ranks
        return goes_on(working, "keeps the others waiting, in a step that may be long") if awaited else Verdict()
    if working:
        report = reports[working[0]]
        where = f"Its last collective is {report.last_collective}, and it is at:\n{report.stack}"
        return Verdict(f"{named(working)} has stopped. {where}", ends_the_job=True)
    if any(report.in_a_save for report in reports.values()):  # a save's collectives carry much, in a large job
        return Verdict()
    one_of_each = {report.last_collective: rank for rank, report in reports.items()}
    listed = "".join(f"\n  - rank {rank} on {host_of(rank)}: {name}" for name, rank in list(one_of_each.items())[:8])
    return Verdict(
        f"Every rank waits in a collective, so a GPU or the network has failed, or they call different ones:{listed}",
        ends_the_job=True,
    )
