"""QK-Clip: shrink the query and key weights of each head whose largest logit S passed tau, by gamma = tau / S."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def clip_factors(max_logits: Tensor, tau: float) -> Tensor:
    """Exactly 1 for every head that is not above tau, which includes negative and unseen ones."""
    return torch.where((max_logits > tau) & max_logits.isfinite(), tau / max_logits, 1.0)


@dataclass(frozen=True, eq=False)
class ClipRows:
    """For each row of a weight or bias: its head, and the power of that head's gamma that scales it."""

    heads: Tensor
    powers: Tensor

    @classmethod
    def repeating(cls, pattern: Sequence[tuple[int, int, float]], repeats: int, heads_per_repeat: int) -> "ClipRows":
        """`pattern` lists stretches of rows as `(rows, head within the repeat, power)`."""
        rows, heads, powers = (torch.tensor(column) for column in zip(*pattern, strict=True))
        offsets = torch.arange(repeats)[:, None] * heads_per_repeat
        return cls((offsets + heads.repeat_interleave(rows)).flatten(), powers.repeat_interleave(rows).repeat(repeats))

    def shard(self, rank: int, ranks: int, device: torch.device) -> "ClipRows":
        return ClipRows(self.heads.chunk(ranks)[rank].to(device), self.powers.chunk(ranks)[rank].to(device))

    def factors(self, gamma: Tensor) -> Tensor:
        return gamma[self.heads].pow(self.powers)

    def apply(self, weight: Tensor, gamma: Tensor) -> None:
        weight.mul_(self.factors(gamma).view(-1, *[1] * (weight.dim() - 1)))


def query_rows(heads: int, groups: int, width: int, gate_width: int = 0) -> ClipRows:
    """A key that several heads share must stay as it is, so their queries take the whole of gamma."""
    return ClipRows.repeating([(width, 0, 0.5 if groups == heads else 1.0), (gate_width, 0, 0.0)], heads, 1)


def key_rows(heads: int, width: int) -> ClipRows:
    """For multi-head attention only."""
    return ClipRows.repeating([(width, 0, 0.5)], heads, 1)


def fused_qkv_rows(heads: int, groups: int, width: int, gated: bool) -> ClipRows:
    """Group after group: its queries, their output gates if any, its key, its value."""
    per_group = heads // groups
    pattern = [(width, head, 0.5 if per_group == 1 else 1.0) for head in range(per_group)]
    pattern += [(per_group * width * gated, 0, 0.0), (width, 0, 0.5 if per_group == 1 else 0.0), (width, 0, 0.0)]
    return ClipRows.repeating(pattern, groups, per_group)


def mla_query_rows(heads: int, own_width: int, shared_width: int) -> ClipRows:
    """Each head has a part that meets its own key, then a part that meets the key that all heads share."""
    return ClipRows.repeating([(own_width, 0, 0.5), (shared_width, 0, 1.0)], heads, 1)


def mla_key_value_rows(heads: int, key_width: int, value_width: int) -> ClipRows:
    return ClipRows.repeating([(key_width, 0, 0.5), (value_width, 0, 0.0)], heads, 1)
