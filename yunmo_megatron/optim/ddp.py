"""Finding out whether DDP gives all its ranks the same gradients of a model, so that they can share Muon's work.

A trainer wraps the model after the optimizer is built, and only a forward pass shows that it has.
"""

import weakref
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
from torch.nn.parallel import DistributedDataParallel


class Pass(NamedTuple):
    """A forward pass with gradients inside DDP."""

    group: dist.ProcessGroup
    averages: bool
    """Whether its backward pass is known to leave every gradient the same on all ranks. Local SGD's does not."""


_LATEST: "weakref.WeakKeyDictionary[nn.Module, Pass]" = weakref.WeakKeyDictionary()


def watch(model: nn.Module) -> None:
    """Record the forward passes of `model` from now on."""
    model.register_forward_pre_hook(_record)


def latest_pass(model: nn.Module) -> Pass | None:
    """The last one since the previous call, if there was any."""
    return _LATEST.pop(model, None)


def _record(model: nn.Module, inputs: object) -> None:
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return
    if wrapper := DistributedDataParallel._get_active_ddp_module():
        known_hooks = all(
            getattr(hook, "__module__", None) == default_hooks.__name__ for hook, _ in wrapper._comm_hooks
        )
        averages = wrapper.require_backward_grad_sync and known_hooks and not wrapper.parameters_to_ignore
        _LATEST[model] = Pass(wrapper.process_group, averages)
