"""How long the ranks of a large job take to meet and agree, against a real store over loopback.

Each rank is a thread that makes a real rank's calls. The threads share a few connections and one interpreter, so the
time is that of all ranks' calls together.
"""

import time
from concurrent.futures import ThreadPoolExecutor

import torch.distributed as dist

from benchmarks.report import Report, arguments
from yunmo_megatron.registry.agreement import agree
from yunmo_megatron.training.meeting import join_attempt

_CONNECTIONS, _TIMEOUT_SECONDS = 4, 300
MANIFEST = {"megatron": {f"flag-{index}": index for index in range(100)}}


def seconds_to_meet(world: int) -> float:
    server = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
    clients = [dist.TCPStore("127.0.0.1", server.port) for _ in range(_CONNECTIONS)]

    def start(rank: int) -> None:
        store = clients[rank % _CONNECTIONS]
        attempt = dist.PrefixStore(join_attempt(store, rank, world, _TIMEOUT_SECONDS), store)
        if rank == 0:
            attempt.set("folder", "")
        agree(attempt, rank, world, MANIFEST, _TIMEOUT_SECONDS)
        attempt.get("folder")

    began = time.perf_counter()
    with ThreadPoolExecutor(world) as pool:
        list(pool.map(start, range(world)))
    return time.perf_counter() - began


if __name__ == "__main__":
    rows = [{"ranks": world, "seconds": seconds_to_meet(world)} for world in (819, 8192)]
    Report(arguments(__doc__).json).add("meeting", rows)
