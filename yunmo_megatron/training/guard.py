"""Checking a checkpoint before it is loaded, and judging each step before its update."""

import math
import socket
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.optimizer import MegatronOptimizer
from megatron.training.global_vars import get_run_config
from torch import Tensor

from yunmo_megatron.checkpoints.files import check_sizes, check_sums, checksums
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.gathering import from_all_ranks
from yunmo_megatron.training.checksums import any_rank

Update = tuple[bool, Any, Any]
"""What an optimizer's `step` returns: whether it updated, the gradient norm, and the count of zeros."""


def check_checkpoint(checkpoint: Path, manifest: Mapping[str, Any], device: str) -> None:
    """Each rank reads its share of the files. All raise if any file is damaged."""
    names, damage = sorted(manifest["files"])[dist.get_rank() :: dist.get_world_size()], None
    try:
        check_sizes(checkpoint, manifest, names)
        check_sums(checkpoint, manifest, checksums(checkpoint, names))
    except ConfigError as error:
        damage = str(error)
    if any_rank(torch.tensor(damage is not None, device=device)):
        raise ConfigError(next(filter(None, from_all_ranks(damage))))


class UpdateGate:
    """Holds an optimizer's update back until `allows` has seen the step's loss and gradient norm.

    Every rank gets the same two figures, and so decides alike. Either is None if the run does not measure it.

    Args:
        device: Where the process group reduces.
    """

    def __init__(
        self, optimizer: MegatronOptimizer, allows: Callable[[float | None, float | None], bool], device: str
    ) -> None:
        self.optimizer, self.allows, self.device = optimizer, allows, device
        self.own_loss = torch.zeros(2, dtype=torch.float64, device=device)
        """This rank's sum of losses in the step, and its count of tokens."""
        self.norm: float | Tensor | None = None
        self.asked = self.too_late = self.overflowed = False
        if not get_run_config().optimizer.optimizer_cuda_graph:  # a graph cannot wait for the host
            self._measure, optimizer.get_grad_norm = optimizer.get_grad_norm, self._keep_norm
            self._update, optimizer.step_with_ready_grads = optimizer.step_with_ready_grads, self._update_if_allowed

    def step(self, micro_batches: Sequence[Mapping[str, Tensor]] | None) -> Update:
        """`micro_batches` holds what the loss function reported; only the last pipeline stage has any."""
        self.norm, self.asked, self.too_late, self.overflowed = None, False, False, False
        losses = [report["lm loss"].detach().reshape(-1) for report in micro_batches or () if "lm loss" in report]
        self.own_loss.zero_()
        if losses:  # each is a sum and a count, or a mean
            self.own_loss[1].fill_(len(losses))
            self.own_loss[: len(losses[0])].copy_(torch.stack(losses).double().sum(0))
        updated, norm, _ = result = self.optimizer.step()
        if not self.asked:  # the optimizer left the update out by itself, or made it without passing the gate
            self.norm, self.too_late, self.overflowed = norm, updated, not updated and norm is None
            self._ask()
        return result

    def ranks_without_a_finite_loss(self) -> dict[int, str]:
        """With their hosts. Every rank must call it."""
        host = None if math.isfinite(self.own_loss[0]) else socket.gethostname()
        return {rank: name for rank, name in enumerate(from_all_ranks(host)) if name}

    def _keep_norm(self) -> float | Tensor | None:
        self.norm = self._measure()
        return self.norm

    def _update_if_allowed(self) -> bool:
        if self.norm is None:  # a lone optimizer that does not clip
            self._keep_norm()
        return self._ask() and self._update()

    def _ask(self) -> bool:
        self.asked, norm = True, 0.0 if self.norm is None else self.norm
        for apart in getattr(self.optimizer, "grad_norms_by_group", {}).values():  # clipped by a norm of their own
            norm = norm + 0 * apart  # only passes on that it is not finite
        sums = torch.cat([self.own_loss, self.own_loss.new_zeros(1) + norm])
        dist.all_reduce(sums)
        loss, tokens, norm = sums.tolist()
        return self.allows(loss / tokens if tokens else None, norm / dist.get_world_size() or None)
