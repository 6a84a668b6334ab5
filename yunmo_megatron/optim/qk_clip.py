"""QK-Clip (Kimi K2, arXiv:2507.20534), which bounds attention logits by rescaling the query and key weights.

If a head's largest logit S exceeds the threshold tau, its logits are scaled by gamma = tau / S. Usually its query
and key rows each take sqrt(gamma). The functions here say which rows take which power, for each layout of weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


def clip_factors(max_logits: Tensor, tau: float) -> Tensor:
    """Each head's gamma, shaped like `max_logits`: `tau / S` if its S is finite and above `tau`, else exactly 1."""
    return torch.where((max_logits > tau) & max_logits.isfinite(), tau / max_logits, 1.0)


@dataclass(frozen=True, eq=False)
class ClipRows:
    """How QK-Clip scales the rows of one weight or bias: row i by `gamma[heads[i]] ** powers[i]`."""

    heads: Tensor
    """`[rows]`: the head to which each row belongs."""
    powers: Tensor
    """`[rows]`: 0.5 or 1, or 0 for a row that is not scaled."""

    @classmethod
    def repeating(cls, pattern: Sequence[tuple[int, int, float]], repeats: int, heads_per_repeat: int) -> "ClipRows":
        """The rows of a weight in which one pattern repeats.

        Args:
            pattern: Consecutive runs of rows, each as `(number of rows, head within the repeat, power)`.
            repeats: How many times the pattern occurs.
            heads_per_repeat: The number of heads that one repeat covers.
        """
        rows, heads, powers = (torch.tensor(column) for column in zip(*pattern, strict=True))
        offsets = torch.arange(repeats)[:, None] * heads_per_repeat
        return cls((offsets + heads.repeat_interleave(rows)).flatten(), powers.repeat_interleave(rows).repeat(repeats))

    def shard(self, rank: int, ranks: int, device: torch.device) -> "ClipRows":
        """The rows that `rank` holds when they are sharded evenly over `ranks`, on `device`. Heads keep their index."""
        return ClipRows(self.heads.chunk(ranks)[rank].to(device), self.powers.chunk(ranks)[rank].to(device))

    def factors(self, gamma: Tensor) -> Tensor:
        """Each row's factor, `[rows]`, from each head's `gamma`, `[heads]`."""
        return gamma[self.heads].pow(self.powers)

    def apply(self, weight: Tensor, gamma: Tensor) -> None:
        """Scale `weight`, `[rows, ...]`, in place, given each head's `gamma`, `[heads]`."""
        weight.mul_(self.factors(gamma).view(-1, *[1] * (weight.dim() - 1)))


def query_rows(heads: int, groups: int, width: int, gate_width: int = 0) -> ClipRows:
    """The rows of a separate query projection.

    A key that several heads share cannot be scaled for just one of them, so their queries take the whole of gamma.

    Args:
        heads: The number of query heads.
        groups: The number of key-value heads.
        width: The head dimension.
        gate_width: The rows of output gate that follow each head's query. They are not scaled.
    """
    return ClipRows.repeating([(width, 0, 0.5 if groups == heads else 1.0), (gate_width, 0, 0.0)], heads, 1)


def key_rows(heads: int, width: int) -> ClipRows:
    """The rows of a separate key projection with `heads` heads of dimension `width`. For multi-head attention only."""
    return ClipRows.repeating([(width, 0, 0.5)], heads, 1)


def fused_qkv_rows(heads: int, groups: int, width: int, gated: bool) -> ClipRows:
    """The rows of Megatron's fused QKV projection: for each query group, its queries, their gates, its key and value.

    Args:
        heads: The number of query heads.
        groups: The number of key-value heads.
        width: The head dimension.
        gated: Whether the projection includes output gates.
    """
    per_group = heads // groups
    pattern = [(width, head, 0.5 if per_group == 1 else 1.0) for head in range(per_group)]
    pattern += [(per_group * width * gated, 0, 0.0), (width, 0, 0.5 if per_group == 1 else 0.0), (width, 0, 0.0)]
    return ClipRows.repeating(pattern, groups, per_group)


def mla_query_rows(heads: int, own_width: int, shared_width: int) -> ClipRows:
    """The rows of MLA's query up-projection.

    Args:
        heads: The number of heads.
        own_width: Each head's first rows, which meet that head's key. They take sqrt(gamma).
        shared_width: Its rotary rows, which meet the key that all heads share. They take the whole of gamma.
    """
    return ClipRows.repeating([(own_width, 0, 0.5), (shared_width, 0, 1.0)], heads, 1)


def mla_key_value_rows(heads: int, key_width: int, value_width: int) -> ClipRows:
    """The rows of MLA's key-value up-projection: for each of `heads`, `key_width` rows, then `value_width` unscaled."""
    return ClipRows.repeating([(key_width, 0, 0.5), (value_width, 0, 0.0)], heads, 1)
