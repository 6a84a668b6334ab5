"""Holding a reference run to the job's course, so that each comparison sees the errors of one step alone.

The reference starts every step from the job's weights, routes by the job's logits, and gives its optimizer the job's
gradients. Left to itself it would drift: Adam turns the rounding of a small gradient into a whole step.
"""

from collections.abc import Sequence
from functools import cache

import torch
from torch import Tensor

from yunmo_megatron.gathering import from_all_ranks
from yunmo_megatron.verification.recordings import Key, Recording
from yunmo_megatron.verification.rounding import FP32, Noise
from yunmo_megatron.verification.shards import Shard

_NUDGE = 2.0**-13
"""Far below a 16-bit logit's rounding, and far above that of the fp32 score which is made of it."""


def unmatched_weights(job: Recording, shards: Sequence[Shard]) -> dict[str, str]:
    """A sentence for each weight that the job and this reference do not have alike. Every rank must call it."""
    theirs = {key.name: pieces[0].shape for key, pieces in job.pieces.items() if key.kind in ("weight", "update")}
    parts = {part.name: (part.shape, part.is_padded) for shard in shards for part in shard.parts}
    own = {name: part for rank in from_all_ranks(parts) for name, part in rank.items()}
    found = {name: f"The job has the weight {name}, and the reference has not." for name in theirs if name not in own}
    for name, (shape, is_padded) in own.items():
        if name not in theirs:
            found[name] = f"The reference has the weight {name}, and the job has not."
        elif theirs[name][is_padded:] != shape[is_padded:]:  # only the rows are padded
            found[name] = f"{name} has the shape {theirs[name]} in the job and {shape} in the reference."
    return found


class Guide:
    def __init__(self, job: Recording, shards: Sequence[Shard], noise: Noise | None) -> None:
        self.job, self.shards, self.noise, self.step = job, shards, noise, 0
        self.whole = cache(job.whole)
        self.dtypes = {key.name: pieces[0].values.dtype for key, pieces in job.pieces.items() if key.kind == "weight"}
        self.rounds = any(dtype.itemsize < 4 for dtype in self.dtypes.values())

    @torch.no_grad()
    def begin_step(self, step: int) -> None:
        """Give the model the job's master weights, rounded as the job's model holds them."""
        self.step, self.weights = step, cache(lambda name: self.job.weights_before(step, name))
        self.whole.cache_clear()
        for shard in self.shards:
            values = shard.cut_from(self.weights).to(self.dtypes.get(shard.parts[0].name, torch.float32))
            shard.tensor.copy_(values.view(shard.tensor.shape))

    def logits(self, router: str, rows: Tensor) -> Tensor | None:
        """Two 16-bit logits are often equal. A nudge then breaks the tie as the job did."""
        if Key(self.step, "routes", router) not in self.job.pieces:
            return None
        logits, chosen = (self.whole(Key(self.step, kind, router))[rows] for kind in ("output", "routes"))
        return logits + self.rounds * _NUDGE * chosen * (1 + logits.abs())

    @torch.no_grad()
    def before_update(self, loss_scale: float) -> None:
        """Give the optimizer the job's master weights and gradients."""
        for shard in (shard for shard in self.shards if shard.master is not None):
            assert shard.master is not None
            owned, noise = shard.owned or slice(None), self.noise
            weights, gradients = shard.cut_from(self.weights)[owned], shard.cut_from(self._gradient)[owned]
            if noise:
                weights, gradients = noise.added_to(weights, FP32), noise.added_to(gradients, noise.rounding.optimizer)
            shard.master.copy_(weights.view(shard.master.shape))
            shard.tensor.main_grad.view(-1)[owned] = gradients * loss_scale  # type: ignore[attr-defined]

    def _gradient(self, name: str) -> Tensor:
        key = Key(self.step, "gradient", name)
        return self.whole(key) if key in self.job.pieces else torch.zeros_like(self.weights(name))
