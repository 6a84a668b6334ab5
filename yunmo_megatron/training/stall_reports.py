"""What each rank of a stalled job is doing, and which of them the others wait for."""

import json
import sys
import threading
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist

_COMPILERS = {"triton": ("compile", "_bench"), "_inductor": ("compile_fx",), "_dynamo": ("compile_inner",)}
"""By a folder on its path, the functions that compile or autotune. Any step that brings a new shape may call them."""
_SAVING = "save_checkpoint", "finish_a_written_save", "check_checkpoint", "roll_back"
_STACK_FRAMES = 6


@dataclass(frozen=True)
class Report:
    stack: str
    last_collective: str
    waits: bool
    """Whether a collective that the rank has started is unfinished."""
    compiling: bool
    saving: bool
    """Or loading, in a rollback."""
    broken: bool = False
    """Whether a collective has failed on this rank."""


def report_on_this_rank(*, broken: bool) -> Report:
    """From the stacks of its threads, and from PyTorch's flight recorder."""
    recorder = torch._C._distributed_c10d
    dump = recorder._dump_nccl_trace_json if dist.get_backend() == "nccl" else recorder._dump_fr_trace_json  # type: ignore[attr-defined]
    entries = json.loads(dump(True, False)).get("entries", [])
    unfinished = [entry for entry in entries if not entry["retired"]]
    last = next(iter(unfinished or entries[::-1]), None)
    stacks = {thread: traceback.extract_stack(frame) for thread, frame in sys._current_frames().items()}
    main = stacks[threading.main_thread().ident or 0]
    frames = [frame for stack in stacks.values() for frame in stack]  # the backward pass has a thread of its own
    return Report(
        stack="".join(traceback.format_list(main[-_STACK_FRAMES:])).rstrip(),
        last_collective=f"{last['profiling_name']} number {last['collective_seq_id']} of {last['process_group'][1]}"
        if last
        else "not recorded",
        waits=bool(unfinished) or any(part in main[-1].filename for part in ("/torch/distributed/", "/p2p_comm")),
        compiling=any(
            frame.name in names and f"/{folder}/" in frame.filename
            for frame in frames
            for folder, names in _COMPILERS.items()
        ),
        saving=any(frame.name in _SAVING for frame in main),
        broken=broken,
    )


def judge(reports: Mapping[int, Report], ranks: int, host_of: Callable[[int], str]) -> str:
    """Name the rank that has stopped, from the reports of those that answered. Empty if the job is only slow."""

    def named(suspects: list[int]) -> str:
        others = f" (and {len(suspects) - 1} more)" * (len(suspects) > 1)
        return f"Rank {suspects[0]} on {host_of(suspects[0])}{others} has stopped"

    if any(report.compiling for report in reports.values()):
        return ""
    if silent := [rank for rank in range(ranks) if rank not in reports]:
        witness = min(reports, key=lambda rank: not reports[rank].waits)
        return (
            f"{named(silent)}: it does not answer, so its process is frozen or dead, its host is down or its link is "
            f"cut. The last collective of rank {witness} is {reports[witness].last_collective}."
        )
    if any(report.saving or report.broken for report in reports.values()):
        return ""
    if stuck := [rank for rank, report in reports.items() if not report.waits]:
        report = reports[stuck[0]]
        return f"{named(stuck)}. Its last collective is {report.last_collective}, and it is at:\n{report.stack}"
    one_of_each = {report.last_collective: rank for rank, report in reports.items()}
    listed = "".join(f"\n  - rank {rank} on {host_of(rank)}: {name}" for name, rank in list(one_of_each.items())[:8])
    return f"Every rank waits in a collective, so a GPU or the network has failed, or they call different ones:{listed}"
