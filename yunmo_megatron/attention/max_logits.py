"""Tracking each head's largest attention logit for QK-Clip, without computing all logits a second time.

The attention kernel returns each query's log-sum-exp, which is an upper bound on its largest logit. A query whose
bound is below the clipping threshold cannot trigger the clip, so only the other queries' logits are recomputed.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from yunmo_megatron.attention import reference
from yunmo_megatron.attention.block import Block


@dataclass(frozen=True, eq=False)
class MaxLogits:
    """The running maximum of each head's logits, over all the attention calls that are given this object."""

    values: Tensor
    """fp32 `[h]`, updated in place. A value above `threshold` is exact; any other is an upper bound."""
    threshold: float = -torch.inf
    """QK-Clip's tau. The default makes every value exact, at the cost of recomputing all logits."""

    @classmethod
    def empty(cls, heads: int, threshold: float = -torch.inf, device: torch.device | str = "cpu") -> "MaxLogits":
        """A tracker on `device` for `heads` heads that has seen no logits: all its values are minus infinity."""
        return cls(torch.full((heads,), -torch.inf, device=device), threshold)

    def heads(self, start: int, count: int) -> "MaxLogits":
        """A tracker for the `count` heads from `start` on. It shares memory with this one."""
        return MaxLogits(self.values[start : start + count], self.threshold)

    @torch.no_grad()
    def observe(self, q: Tensor, k: Tensor, lse: Tensor, block: Block) -> None:
        """Update the maxima with the logits of one kernel call.

        Args:
            q: The call's queries, `[s, b, h, d]`.
            k: Its keys, `[s_kv, b, h_kv, d]`.
            lse: The log-sum-exp that it returned, `[b, h, s]`.
            block: Its scale and mask.
        """
        if len(self.values) != q.shape[2]:
            raise ValueError(f"max_logits tracks {len(self.values)} heads, but the queries have {q.shape[2]}")
        if block.mirrored:
            q, k, lse = q.flip(0), k.flip(0), lse.flip(-1)
        if q.is_cuda and q.dtype != torch.float64:
            from yunmo_megatron.attention.max_logits_kernel import raise_max_logits

            raise_max_logits(self.values, self.threshold, q, k, lse, block)
            return
        if bool((lse > self.threshold).any()):
            exact = torch.cat([logits.amax(-1) for *_, logits in reference.strips(q, k, block)], -1)
            lse = torch.where(lse > self.threshold, exact.flatten(1, 2), lse)
        torch.maximum(self.values, lse.amax((0, 2)).float(), out=self.values)
