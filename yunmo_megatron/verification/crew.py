"""Starting trials. Megatron trains once in a process, so each rank of each trial is a fork of this one.

Alone, this process forks all ranks. Under torchrun each process forks its own, and rank 0 leads.
"""

import gc
import logging
import multiprocessing
import os
import pickle
import re
import socket
import sys
import time
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from importlib import import_module
from multiprocessing.connection import wait
from multiprocessing.process import BaseProcess
from pathlib import Path

import torch
import torch.distributed as dist

from yunmo_megatron.api import visible_device
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.registry.agreement import wait_until
from yunmo_megatron.registry.install import prepare
from yunmo_megatron.training import hooks
from yunmo_megatron.training.meeting import Meeting, rank, spans_nodes, world_size
from yunmo_megatron.verification.recordings import Recording
from yunmo_megatron.verification.setups import Setup
from yunmo_megatron.verification.trials import Trial, TrialFailed, run_rank

_LOOPBACK = "127.0.0.1"
_PARTING_SECONDS = 5
"""How long the other ranks get to end by themselves, once one has failed."""
_LINES_SHOWN = 25
_NOISE = re.compile(r"(\[rank\d+\]:)?\[W\d{4} |Exception raised from |frame #\d|<omitting python frames>")
"""PyTorch's warnings of a peer that has left, whose C++ frames would push the cause out of those lines."""
_Ending = tuple[int, str]
"""A rank's exit status, and the end of its standard error."""


@dataclass(frozen=True)
class _Order:
    number: int
    trial: Trial
    host: str
    port: int

    @property
    def label(self) -> str:
        return f"{self.number}-{self.trial.name}"


class Crew:
    """Making one under torchrun waits for all ranks.

    Args:
        logs: Gets a folder for each trial.
        scratch: Holds the recordings until they are read.
    """

    def __init__(self, logs: Path, scratch: Path) -> None:
        torch.set_num_threads(1)  # a fork would hang on a pool of threads that this process had started
        self.logs, self.scratch, self.trials, self.messages = logs, scratch, 0, 0
        self.has_failures = False
        self.store = Meeting().store if world_size() > 1 else None

    def follow(self) -> int:
        """On a rank other than 0: run its share of the trials. Returns the status that rank 0 ends with."""
        assert self.store
        while True:
            self.messages += 1
            wait_until(lambda: bool(self.store and self.store.check([f"order/{self.messages}"])), float("inf"))
            order = pickle.loads(self.store.get(f"order/{self.messages}"))
            if isinstance(order, int):
                self.store.add("dismissed", 1)
                return order
            if rank() < order.trial.setup.world:
                (ending,) = self._wait(order, self._fork(order, [rank()], None, 1))
                self.store.set(f"ending/{order.number}/{rank()}", pickle.dumps(ending))  # type: ignore[arg-type]

    def dismiss(self, status: int) -> None:
        if store := self.store:
            self._tell(status)
            wait_until(lambda: store.add("dismissed", 0) == world_size() - 1, _PARTING_SECONDS)

    def record(self, *trials: Trial) -> list[Recording]:
        """Run the trials, as many at a time as there are cores for. Raises `TrialFailed`."""
        at_once = max(1, _cores() // max(trial.setup.world for trial in trials))
        batches = [trials[start : start + at_once] for start in range(0, len(trials), at_once)]
        return [recording for batch in batches for recording in self._record_together(batch)]

    def _record_together(self, trials: Sequence[Trial]) -> list[Recording]:
        started, threads = [], max(1, _cores() // sum(trial.setup.world for trial in trials))
        try:
            for trial in trials:
                started.append(self._start(trial, threads))
            return [self._collect(order, processes) for order, processes in started]
        finally:
            _kill(process for _, processes in started for process in processes.values())

    def _start(self, trial: Trial, threads: int) -> tuple[_Order, dict[int, BaseProcess]]:
        world, across_nodes = trial.setup.world, spans_nodes() and trial.setup.world > 1
        if self.store and world > world_size():
            raise ConfigError(f"The {trial.name} needs {world} ranks, and there are {world_size()}. Start that many.")
        self.trials += 1
        with socket.create_server(("" if across_nodes else _LOOPBACK, 0), backlog=socket.SOMAXCONN) as listener:
            host = os.environ["MASTER_ADDR"] if across_nodes else _LOOPBACK
            order = _Order(self.trials, trial, host, listener.getsockname()[1])
            if self.store and world > 1:
                self._tell(replace(order, trial=replace(trial, follows=None)))
            return order, self._fork(order, [0] if self.store else range(world), listener, threads)

    def _collect(self, order: _Order, processes: dict[int, BaseProcess]) -> Recording:
        endings, path = self._wait(order, processes), self.scratch / order.label
        if store := self.store:
            for other in range(1, order.trial.setup.world):
                wait_until(lambda other=other: store.check([f"ending/{order.number}/{other}"]), float("inf"))  # type: ignore[misc]
                endings.append(pickle.loads(store.get(f"ending/{order.number}/{other}")))
        if statuses := {status for status, _ in endings} - {0}:
            said = max((text for _, text in endings), key=lambda text: ("error: " in text, len(text)))
            message = said or f"Its ranks ended with the statuses {[status for status, _ in endings]}."
            refused = 2 in statuses and 1 not in statuses
            self.has_failures |= not refused
            raise TrialFailed(message, refused=refused)
        if not path.exists():
            raise TrialFailed(
                "The run never reached the end of Megatron's pretrain(), so nothing was recorded.", refused=True
            )
        recording = torch.load(path, weights_only=False)
        path.unlink()
        return recording

    def _tell(self, message: _Order | int) -> None:
        assert self.store
        self.messages += 1
        self.store.set(f"order/{self.messages}", pickle.dumps(message))  # type: ignore[arg-type]

    def _fork(
        self, order: _Order, ranks: Iterable[int], listener: socket.socket | None, threads: int
    ) -> dict[int, BaseProcess]:
        _import_ahead(order.trial.setup)
        (self.logs / order.label).mkdir(parents=True, exist_ok=True)
        processes: dict[int, BaseProcess] = {}
        for own in ranks:
            job = order, own, listener, threads
            processes[own] = multiprocessing.get_context("fork").Process(target=self._be_a_rank, args=job)
            processes[own].start()
        return processes

    def _be_a_rank(self, order: _Order, own: int, listener: socket.socket | None, threads: int) -> None:
        logs = self.logs / order.label
        os.environ.update(_environment(order, own, alone=self.store is None))
        for number, name in ((1, "out"), (2, "err")):
            os.dup2(os.open(logs / f"rank{own}.{name}", os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o644), number)
        sys.stdout, sys.stderr = (open(number, "w", buffering=1, closefd=False) for number in (1, 2))  # noqa: SIM115
        torch.set_num_threads(threads)
        if listener and own == 0:  # it does what torchrun's agent would, with a store that no earlier trial has used
            self.served = dist.TCPStore(
                order.host, order.port, is_master=True, wait_for_workers=False, master_listen_fd=listener.detach()
            )
        sys.exit(run_rank(order.trial, logs, self.scratch / order.label))

    def _wait(self, order: _Order, processes: dict[int, BaseProcess]) -> list[_Ending]:
        deadline, key = float("inf"), f"failed/{order.number}"
        try:
            while (running := [one for one in processes.values() if one.is_alive()]) and time.monotonic() < deadline:
                wait([process.sentinel for process in running], 0.5)
                failed = any(process.exitcode for process in processes.values())
                if failed and self.store:
                    self.store.set(key, "")
                if failed or (self.store and self.store.check([key])):
                    deadline = min(deadline, time.monotonic() + _PARTING_SECONDS)
        finally:
            _kill(processes.values())
        endings = []
        for own, process in processes.items():
            lines = (self.logs / order.label / f"rank{own}.err").read_text(errors="replace").strip().splitlines()
            shown = [line for line in lines if not _NOISE.match(line)][-_LINES_SHOWN:]
            endings.append((process.exitcode or 0, "\n".join(shown)))
        return endings


def _environment(order: _Order, own: int, *, alone: bool) -> dict[str, str]:
    setup = order.trial.setup
    world = setup.world
    variables: dict[str, object] = {"RANK": own, "WORLD_SIZE": world, "TORCHELASTIC_USE_AGENT_STORE": True}
    variables |= {"MASTER_ADDR": order.host, "MASTER_PORT": order.port}
    if order.host == _LOOPBACK:
        variables |= {"LOCAL_WORLD_SIZE": world, "GLOO_SOCKET_IFNAME": "lo"}
    if alone:
        gpus = torch.cuda.device_count() if setup.device == "cuda" else world
        variables |= {"LOCAL_RANK": own % gpus, "NCCL_SOCKET_IFNAME": "lo"}
        if world > gpus:  # NCCL refuses two ranks on one card, unless they seem to be on different hosts
            variables |= {"NCCL_HOSTID": f"rank{own}", "NCCL_IB_DISABLE": 1}
    return {name: str(value) for name, value in variables.items()}


def _import_ahead(setup: Setup) -> None:
    """Import once what every fork would. Beside a GPU, Megatron starts CUDA as it loads, and no fork could use that."""
    logging.getLogger("torch.utils.cpp_extension").setLevel(logging.ERROR)  # it would announce that there is no GPU
    with warnings.catch_warnings(record=True):
        if visible_device() == "cpu":
            patches = [*(patch for patch in setup.catalog if patch.name in setup.patches), *hooks.PATCHES]
            prepare(sorted(patches, key=lambda patch: (patch.order, patch.name)), setup.switched_off)
        else:
            os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
            for module in ("torch._dynamo", "torch._inductor.compile_fx", "torch.distributed.checkpoint"):
                import_module(module)
    gc.freeze()  # a collection in a fork would copy every page


def _kill(processes: Iterable[BaseProcess]) -> None:
    for process in processes:
        process.kill()
        process.join()


def _cores() -> int:
    return len(os.sched_getaffinity(0))
