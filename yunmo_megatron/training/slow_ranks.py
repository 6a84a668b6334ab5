"""The Megatron callback that names a rank which is steadily slower than its peers.

All ranks take equally long for a step, since they wait for the slowest. So it compares what is left without the waits.
"""

import socket
import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.training.callbacks import Callback, CallbackContext

from yunmo_megatron.training.waiting import WaitClock

_INTERVAL, _IN_A_ROW = 10, 5
_TIMES_ITS_PEERS, _SHARE_OF_STEP, _LEAST_SECONDS = 1.2, 0.1, 0.05


def slowest(ranks: Sequence[Sequence[float]]) -> tuple[int, float, float] | None:
    """The rank that holds the others up the most, if any does, with its seconds of work and those of its peers.

    Args:
        ranks: Each rank's pipeline stage, seconds of work, and seconds for the whole step. Peers share a stage.
    """
    stages: dict[float, list[tuple[float, int]]] = defaultdict(list)
    for rank, (stage, work, _) in enumerate(ranks):
        stages[stage].append((work, rank))
    found = []
    for *peers, (work, rank) in (sorted(stage) for stage in stages.values() if len(stage) > 1):
        usual = statistics.median(seconds for seconds, _ in peers)
        if work > _TIMES_ITS_PEERS * usual and work - usual > max(_SHARE_OF_STEP * ranks[rank][2], _LEAST_SECONDS):
            found.append((rank, work, usual))
    return max(found, key=lambda slow: slow[1] - slow[2], default=None)


class SlowRankWatch(Callback):
    """It times every tenth step, and every step while a rank is under suspicion.

    Args:
        name: Gets a rank, its host, its seconds and its peers', once it has been the slowest in five steps in a row.
    """

    def __init__(self, device: str, name: Callable[[int, str, float, float], None]) -> None:
        self.device, self.name, self.clock = device, name, WaitClock(device)
        self.steps = self.streak = 0
        self.suspect: int | None = None
        self.timing = False

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.steps += 1
        due = self.steps % _INTERVAL == 0 or 0 < self.streak < _IN_A_ROW
        self.timing = due and dist.get_world_size() > 1 and parallel_state.is_initialized()
        if self.timing:
            self.clock.start()

    def on_train_step_end(self, context: CallbackContext) -> None:
        if not self.timing:
            return
        whole, waited = self.clock.stop()
        own = torch.tensor(
            [parallel_state.get_pipeline_model_parallel_rank(), whole - waited, whole], device=self.device
        )
        ranks = own.new_empty(dist.get_world_size() * len(own))
        dist.all_gather_into_tensor(ranks, own)
        if (found := slowest(ranks.view(-1, len(own)).tolist())) is None:
            self.suspect, self.streak = None, 0
            return
        rank, work, usual = found
        self.suspect, self.streak = rank, self.streak + 1 if rank == self.suspect else 1
        if self.streak == _IN_A_ROW:
            host = [socket.gethostname()]
            dist.broadcast_object_list(host, rank)
            self.name(rank, host[0], work, usual)
