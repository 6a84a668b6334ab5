"""Each head's largest logit, for QK-Clip, without a second pass over the keys.

A row's log-sum-exp L, which the attention kernel gives anyway, bounds its largest logit from above. Only rows
with L above the threshold can matter to the clip, and only they are looked at again.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from yunmo_megatron.attention import reference
from yunmo_megatron.attention.block import Block


@dataclass(frozen=True, eq=False)
class MaxLogits:
    values: Tensor
    """`[heads]`, fp32, raised in place. A value above the threshold is exact; any other is an upper bound."""
    threshold: float = -torch.inf

    @classmethod
    def empty(cls, heads: int, threshold: float = -torch.inf, device: torch.device | str = "cpu") -> "MaxLogits":
        return cls(torch.full((heads,), -torch.inf, device=device), threshold)

    def heads(self, start: int, count: int) -> "MaxLogits":
        """A view of some heads."""
        return MaxLogits(self.values[start : start + count], self.threshold)

    @torch.no_grad()
    def observe(self, q: Tensor, k: Tensor, lse: Tensor, block: Block) -> None:
        if len(self.values) != q.shape[2]:
            raise ValueError(f"max logits are kept for {len(self.values)} heads, but there are {q.shape[2]}")
        if q.is_cuda and q.dtype != torch.float64:
            from yunmo_megatron.attention.max_logits_kernel import raise_max_logits

            raise_max_logits(self.values, self.threshold, q, k, lse, block)
            return
        if bool((lse > self.threshold).any()):
            exact = torch.cat([logits.amax(-1) for *_, logits in reference.strips(q, k, block)], -1)
            lse = torch.where(lse > self.threshold, exact.flatten(1, 2), lse)
        torch.maximum(self.values, lse.amax((0, 2)).float(), out=self.values)
