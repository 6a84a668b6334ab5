"""A rehearsal's JSON, and the collectives of real ranks as PyTorch's dispatcher sees them."""

import json
import os
import shlex
import tempfile
from collections import Counter

import torch
import torch.distributed as dist
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.ranks import launch
from tests.runs import yunmo
from yunmo_megatron.cli import main

OPERATIONS = {  # each operator's name in a rehearsal, and which of its arguments is the whole tensor
    "allreduce_": ("all_reduce", 0),
    "allreduce_coalesced_": ("all_reduce", 0),
    "allgather_": ("all_gather", 0),
    "_allgather_base_": ("all_gather", 0),
    "allgather_into_tensor_coalesced_": ("all_gather", 0),
    "_reduce_scatter_base_": ("reduce_scatter", 1),
    "reduce_scatter_tensor_coalesced_": ("reduce_scatter", 1),
    "alltoall_base_": ("all_to_all", 1),
    "broadcast_": ("broadcast", 0),
    "send": ("send", 0),
    "recv_": ("receive", 0),
}


def fill_new_memory_with_nan():
    """A GPU's allocator hands out what earlier tensors left, where a CPU's mostly has zeros."""
    torch.use_deterministic_algorithms(True, warn_only=True)


def rehearse(arguments, status=0, **options):
    with tempfile.TemporaryDirectory() as folder:
        statuses, output = yunmo(f"rehearse --json --log-dir {folder} {arguments}", **options)
    assert statuses == [status], output[-6000:]
    return json.JSONDecoder().raw_decode(output, output.index('{\n "format"'))[0]


def totals(rows):
    """A rehearsal's rows, in the form that `real_collectives` gives."""
    found = Counter()
    for row in rows:
        for unit in ("calls", "bytes"):
            found[row["operation"], row["group"], row["ranks"], row["peer"], unit] += row[unit]
    return found


class _Counting(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.found = Counter()

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if operator.namespace == "c10d":
            place = next(index for index, value in enumerate(args) if isinstance(value, torch.ScriptObject))
            group, (operation, whole) = dist.ProcessGroup.unbox(args[place]), OPERATIONS[operator._opname]
            peer = dist.get_global_rank(group, args[place + 1]) if operation in ("send", "receive") else None
            name = "world" if group is dist.group.WORLD else group.group_desc.lower().replace("_group", "")
            if group.size() > 1:
                kind = operation, name, group.size() if peer is None else 2, peer
                self.found[*kind, "calls"] += 1
                self.found[*kind, "bytes"] += sum(tensor.nbytes for tensor in tree_leaves(args[whole]))
        return operator(*args, **(kwargs or {}))


def _count_the_second_step(argv):
    from yunmo_megatron import Patch, apply

    patch, counting, steps = Patch("counting", order=2000), _Counting(), []

    @patch.wrap("megatron.training.training:train_step")
    def count(original, settings, *args, **kwargs):
        steps.append(None)
        if len(steps) == 1:
            return original(*args, **kwargs)
        with counting:
            return original(*args, **kwargs)

    os.environ["LOCAL_RANK"] = "0"
    with apply([patch], defaults=False):
        assert main(argv) == 0
    return counting.found


def real_collectives(arguments, world):
    """For each rank of `yunmo train`, the calls and bytes of each collective in one step."""
    with tempfile.TemporaryDirectory() as folder:
        argv = shlex.split(f"train {arguments} --train-iters 2 --log-dir {folder}")
        return launch(_count_the_second_step, world, argv)[0]
