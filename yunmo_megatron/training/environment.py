"""The environment variables that a rank needs before CUDA starts. A value that the user set stays."""

import os
import re
import subprocess
from collections.abc import Mapping
from typing import Any

_CONNECTIONS = "CUDA_DEVICE_MAX_CONNECTIONS"
_BLACKWELL = 10.0


def adopt_slurm_step() -> None:
    """Under `srun` with no torchrun, set what torchrun would have, so that the step's tasks are one job's ranks."""
    env = os.environ
    if "RANK" in env or int(env.get("SLURM_STEP_NUM_TASKS", 1)) == 1:
        return
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", env["SLURM_STEP_TASKS_PER_NODE"])  # as in 8(x3),4
    tasks = [count for count, nodes in runs for _ in range(int(nodes or 1))]
    has_one_gpu = bool(re.fullmatch(r"[^,]+", env.get("CUDA_VISIBLE_DEVICES", "")))  # as under --gpus-per-task 1
    env["RANK"], env["WORLD_SIZE"] = env["SLURM_PROCID"], env["SLURM_STEP_NUM_TASKS"]
    env["LOCAL_RANK"] = "0" if has_one_gpu else env["SLURM_LOCALID"]
    env["LOCAL_WORLD_SIZE"] = tasks[int(env["SLURM_NODEID"])]
    env.setdefault("MASTER_ADDR", first_host(env["SLURM_STEP_NODELIST"]))
    env.setdefault("MASTER_PORT", str(20_000 + (int(env["SLURM_JOB_ID"]) + int(env["SLURM_STEP_ID"])) % 10_000))


def first_host(node_list: str) -> str:
    """Of a list in Slurm's notation, such as `rack[2-3]n[07,09],login`. A container may have no `scontrol` to ask."""
    return re.sub(r"\[(\d+)[^]]*]", r"\1", node_list).partition(",")[0]


def set_cuda_environment(flags: Mapping[str, Any], device: str, *, layout_is_known: bool) -> None:
    """Hide the GPUs from a run on CPU, or set the number of hardware queues that the layout needs.

    Args:
        flags: Megatron's flags, as far as they are known.
        layout_is_known: False if a script may set its parallel sizes in its own code.
    """
    if device == "cpu":
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
    elif _CONNECTIONS not in os.environ:
        connections = max_connections(flags, layout_is_known=layout_is_known)
        if connections and (connections > 1 or _compute_capability() < _BLACKWELL):
            os.environ[_CONNECTIONS] = str(connections)


def max_connections(flags: Mapping[str, Any], *, layout_is_known: bool = True) -> int | None:
    """The hardware queues that Megatron asks for before Blackwell; None for CUDA's default.

    Tensor and context parallelism rely on kernels starting in order, which takes one queue. FSDP forbids that, and
    overlapping the experts' exchange wants many.
    """
    if flags.get("use-megatron-fsdp") or flags.get("use-torch-fsdp2"):
        return None
    if max(flags.get("tensor-model-parallel-size", 1), flags.get("context-parallel-size", 1)) > 1:
        return 1
    if flags.get("overlap-moe-expert-parallel-comm"):
        return 32
    return None if layout_is_known else 1


def _compute_capability() -> float:
    """Asking torch would start CUDA, which reads the variable once. 0 if the driver's tool cannot tell."""
    try:
        command = ["nvidia-smi", "--id=0", "--query-gpu=compute_cap", "--format=csv,noheader"]
        return float(subprocess.run(command, capture_output=True, text=True).stdout)
    except (OSError, ValueError):
        return 0.0
