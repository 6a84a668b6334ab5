"""Leaving `--clip-grad`'s pass over the matrices' gradients to Muon's step, which reads them anyway."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from megatron.core.optimizer import MegatronOptimizer
from torch import Tensor

from yunmo_megatron.optimizer_chains import leaves
from yunmo_patches.mcore.optimizer.muon import MegatronMuon


class DeferredClip:
    """Only within Megatron's own step is it certain that the update comes next, and that no one takes a norm again."""

    def __init__(self) -> None:
        self._muons: list[MegatronMuon] = []

    @contextmanager
    def during_step(self, optimizer: MegatronOptimizer) -> Iterator[None]:
        outer = self._muons
        self._muons = [leaf.optimizer for leaf in leaves(optimizer) if isinstance(leaf.optimizer, MegatronMuon)]
        try:
            yield
        finally:
            for muon in self._muons:
                muon.scale_next_gradients(None)  # the update may have been skipped
            self._muons = outer

    def take(self, params: list[Tensor], max_norm: float, norm: Tensor | float) -> bool:
        """Take over the clipping of these gradients, if they are exactly one Muon's. Returns whether it did."""
        for muon in self._muons:
            if params and set(params) == {param for group in muon.param_groups for param in group["params"]}:
                scale = torch.as_tensor(max_norm / (norm + 1e-6)).clamp(max=1)  # Megatron's formula
                if isinstance(norm, Tensor) or scale < 1:
                    muon.scale_next_gradients(scale.to(params[0].device, torch.float32).reshape(()))
                return True
        return False
