"""Running a function on real ranks, each in a process of its own."""

import contextlib
import functools
import importlib
import multiprocessing
import os
import pickle
import random
import socket
import sys
import tempfile
import time
import traceback
from concurrent.futures import ProcessPoolExecutor
from multiprocessing.connection import wait
from pathlib import Path

import torch
import torch.distributed as dist

FORKS = multiprocessing.get_context("forkserver")
FORKS.set_forkserver_preload(["tests.preload"])


def free_port():
    """One that stays free until rank 0 binds it: below those that Linux gives other sockets, and no other worker's."""
    worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
    ports = range(20_000 + worker, 29_000, int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1")))
    for port in random.SystemRandom().sample(ports, 50):
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise OSError(f"found no free port in {ports}")


def rank_environment(rank, world, port):
    return {
        "RANK": str(rank),
        "LOCAL_RANK": str(rank),
        "WORLD_SIZE": str(world),
        "LOCAL_WORLD_SIZE": str(world),
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": str(port),
        "GLOO_SOCKET_IFNAME": "lo",
    }


def sharing_one_gpu(rank):
    """NCCL refuses two ranks on one card, unless they seem to be on different hosts."""
    return {"LOCAL_RANK": "0", "NCCL_HOSTID": f"rank{rank}", "NCCL_SOCKET_IFNAME": "lo", "NCCL_IB_DISABLE": "1"}


def _run_rank(call, environment, backend, folder):
    """`call` comes pickled, since loading it imports the test's module, which may start CUDA."""
    os.environ.update(environment)
    multiprocessing.set_start_method("fork", force=True)  # for the data loader's workers, as under torchrun
    rank = int(environment["RANK"])
    with open(folder / f"{rank}.out", "w") as out:
        os.dup2(out.fileno(), 1)
        os.dup2(out.fileno(), 2)
    try:
        function, args = pickle.loads(call)
        if backend:
            dist.init_process_group(backend)
        result = True, function(*args)
    except BaseException:
        result = False, traceback.format_exc()
    (folder / f"{rank}.tmp").write_bytes(pickle.dumps(result))
    (folder / f"{rank}.tmp").rename(folder / f"{rank}.result")
    sys.stdout.flush()
    if backend and result[0]:  # after the result is safe: NCCL may abort a rank whose peer has just left
        dist.barrier()
    os._exit(0 if result[0] else 1)


def _import_without_cuda():
    """Megatron and FLA start CUDA as they are imported, and a fork cannot use it then. These slow imports do not."""
    os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
    for name in ("_dynamo", "_inductor.compile_fx", "distributed.checkpoint", "distributed.fsdp", "utils.tensorboard"):
        importlib.import_module(f"torch.{name}")
    importlib.import_module("transformers.modeling_utils")


@functools.cache
def _gpu_parent():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _import_without_cuda)


def launch(function, world=1, *args, backend=None, gpu=False, timeout=300, environment=None):
    """Each rank's result, and what they printed. A rank that was killed gives None."""
    inherited = {key: value for key, value in os.environ.items() if key.startswith(("YUNMO_", "HF_"))}
    job = pickle.dumps((function, args)), world, backend, gpu, timeout, inherited, environment or {}
    return _gpu_parent().submit(_launch, *job).result() if gpu else _launch(*job)


def _launch(call, world, backend, gpu, timeout, inherited, environment):
    context, port = multiprocessing.get_context("fork") if gpu else FORKS, free_port()
    with tempfile.TemporaryDirectory() as name:
        folder, processes = Path(name), []
        for rank in range(world):
            own = inherited | rank_environment(rank, world, port) | (sharing_one_gpu(rank) if gpu else {}) | environment
            processes.append(context.Process(target=_run_rank, args=(call, own, backend, folder)))
            processes[-1].start()
        deadline = time.monotonic() + timeout
        while (running := [p for p in processes if p.is_alive()]) and time.monotonic() < deadline:
            wait([p.sentinel for p in running], 1)
            if any(p.exitcode for p in processes):
                deadline = min(deadline, time.monotonic() + 3)
        for process in running:
            process.kill()
            process.join()
        output = "".join((folder / f"{rank}.out").read_text() for rank in range(world))
        paths = [folder / f"{rank}.result" for rank in range(world)]
        results = [pickle.loads(path.read_bytes()) if path.exists() else (True, None) for path in paths]
    if errors := [f"rank {rank}:\n{value}" for rank, (ok, value) in enumerate(results) if not ok]:
        raise AssertionError("\n".join([output[-3000:], *errors]))
    assert not running or any(p.exitcode for p in processes if p not in running), f"ranks hung:\n{output[-3000:]}"
    return [value for _, value in results], output


def on_ranks(function, world, *args, gpu=False):
    """With a process group. Returns each rank's result."""
    results, output = launch(_finished, world, function, args, backend="nccl" if gpu else "gloo", gpu=gpu)
    assert all(results), f"a rank died:\n{output[-3000:]}"
    return [result for (result,) in results]


def in_a_process(function, *args):
    """In a fresh process that has Megatron imported and unpatched."""
    (result,), output = launch(_finished, 1, function, args)
    assert result, f"the process died:\n{output[-3000:]}"
    return result[0]


def _finished(function, args):
    return (function(*args),)


@contextlib.contextmanager
def collectives():
    """The names of the collectives that run inside, as the profiler saw them."""
    names = []
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        yield names
    names += [event.name.removeprefix("c10d::") for event in profile.events() if event.name.startswith("c10d::")]
