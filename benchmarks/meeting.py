"""How long the ranks of a large job take to meet and agree, against a real store over loopback.

Each rank is a thread that makes a real rank's calls over a connection of its own. A process holds only a few of them:
thousands of threads in one interpreter spend their time contending for its lock, which real ranks never do.
The store looks up each connection's host name. With a slow resolver, run this in a network namespace of its own.
"""

import multiprocessing
import resource
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection
from threading import Event

import torch.distributed as dist

from benchmarks.report import Report, Row, arguments
from yunmo_megatron.registry.agreement import agree
from yunmo_megatron.training.meeting import join_attempt

_RANKS_IN_A_PROCESS, _TIMEOUT_SECONDS, _REPEATS = 32, 300, 3
MANIFEST = {"megatron": {f"flag-{index}": index for index in range(100)}}


def _start_rank(store: dist.Store, rank: int, world: int, go: Event) -> None:
    """The calls of `yunmo train`, up to the making of its process groups."""

    def from_rank_zero(key: str) -> None:
        if rank == 0:
            attempt.set(key, "")
        attempt.get(key)

    go.wait()
    attempt = dist.PrefixStore(join_attempt(store, rank, world, _TIMEOUT_SECONDS), store)
    from_rank_zero("folder")
    agree(attempt, rank, world, MANIFEST, _TIMEOUT_SECONDS)
    from_rank_zero("log name")


def _run_ranks(ranks: range, world: int, parent: Connection) -> None:
    port, go = parent.recv(), Event()
    with ThreadPoolExecutor(len(ranks)) as pool:
        starts = [pool.submit(_start_rank, dist.TCPStore("127.0.0.1", port), rank, world, go) for rank in ranks]
        parent.send("connected")
        parent.recv()
        go.set()
        for start in starts:
            start.result()
        parent.send("agreed")
        parent.recv()  # ending now would take the processor from ranks that are still timed


def meet(world: int) -> Row:
    forks, pipes, processes = multiprocessing.get_context("fork"), [], []
    for first in range(0, world, _RANKS_IN_A_PROCESS):
        ours, theirs = forks.Pipe()
        ranks = range(world)[first : first + _RANKS_IN_A_PROCESS]
        processes.append(forks.Process(target=_run_ranks, args=(ranks, world, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(ours)
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)

    def seconds_for(order: object) -> float:
        began = time.perf_counter()
        for pipe in pipes:
            pipe.send(order)
        for pipe in pipes:
            pipe.recv()
        return time.perf_counter() - began

    connecting, busy_before = seconds_for(server.port), time.process_time()
    row = {"connecting": connecting, "seconds": seconds_for("go"), "store's CPU": time.process_time() - busy_before}
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send("end")
        process.join()
    return row


if __name__ == "__main__":
    args, (_, most_files) = arguments(__doc__), resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    runs = [{"ranks": world} | meet(world) for _ in range(_REPEATS) for world in (819, 8192)]
    medians = [{key: statistics.median(run[key] for run in runs[size::2]) for key in runs[0]} for size in (0, 1)]
    report = Report(args.json)
    report.add("each run", runs)
    report.add("meeting", medians)
