"""Ulysses context parallelism (arXiv:2309.14509).

An all-to-all turns a shard of the tokens into a shard of the heads. Attention then runs on the whole sequence, and a
second all-to-all restores the sharding by tokens.
"""

import math
from collections.abc import Callable
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn

from yunmo_megatron.attention.max_logits import MaxLogits
from yunmo_megatron.sequence import Documents
from yunmo_megatron.sequence.exchange import Pending, gather_sequence, scatter_sequence
from yunmo_megatron.sequence.zigzag import zigzag_order


class UlyssesAttention(nn.Module):
    """Runs `core` on the whole sequence for this rank's share of the heads.

    Args:
        core: The attention to run, such as a `FusedAttention`. It takes `[s, b, h, d]` queries, keys and values,
            and returns `[s, b, h, dv]` or `[s, b, h * dv]`.
        group: The ranks that share the sequence. None means this rank alone.
        head_groups: The number of rounds in which a rank processes its heads. More rounds need smaller buffers,
            and one round's all-to-all overlaps another's attention.
        zigzag: Whether the shards have Megatron's zigzag layout. If False, rank r holds the r-th contiguous part.
    """

    def __init__(
        self,
        core: Callable[..., Tensor],
        group: dist.ProcessGroup | None = None,
        *,
        head_groups: int = 1,
        zigzag: bool = True,
    ) -> None:
        super().__init__()
        if head_groups < 1:
            raise ValueError(f"head_groups must be at least 1, got {head_groups}")
        self.core, self.group, self.head_groups, self.zigzag = core, group, head_groups, zigzag

    def forward(self, query: Tensor, key: Tensor, value: Tensor, *args: object, **kwargs: object) -> Tensor:
        """The attention output for this rank's `s` tokens: `[s, b, h, dv]` or `[s, b, h * dv]`, as `core` returns it.

        Args:
            query: `[s, b, h, d]`: this rank's shard. `h` must be a multiple of `ranks * head_groups`.
            key: `[s, b, h_kv, d]`. Its heads are repeated as far as needed to divide among the ranks and rounds.
            value: `[s, b, h_kv, dv]`, likewise.
            *args: Passed to `core`.
            **kwargs: Passed to `core`. `documents` describes the whole sequence. `max_logits` has all `h` heads,
                of which each rank updates its share; take the maximum over the group.
        """
        ranks, rank = (1, 0) if self.group is None else (self.group.size(), self.group.rank())
        rounds, head_shards = self.head_groups, ranks * self.head_groups
        if head_shards == 1:
            return self.core(query, key, value, *args, **kwargs)
        heads = query.shape[2]
        if heads % head_shards:
            raise ValueError(f"{heads} heads do not divide among {ranks} ranks in {rounds} head groups")
        if (copies := head_shards // math.gcd(head_shards, key.shape[2])) > 1:
            key, value = key.repeat_interleave(copies, dim=2), value.repeat_interleave(copies, dim=2)
        split = [t.unflatten(2, (ranks, rounds, -1)) for t in (query, key, value)]
        inputs = list(zip(*(t.unbind(3) if rounds > 1 else [t.squeeze(3)] for t in split), strict=True))
        order = None
        if self.zigzag and ranks > 1:
            order = zigzag_order(
                len(query) * ranks, ranks, query.device, cast("Documents | None", kwargs.get("documents"))
            )

        def gather(tensors: tuple[Tensor, ...]) -> Pending:
            if self.group is None or ranks == 1:
                return lambda: [t.squeeze(2) for t in tensors]
            return gather_sequence(tensors, self.group, order)

        def scatter(tensor: Tensor) -> Pending:
            if self.group is None or ranks == 1:
                return lambda: [tensor.unsqueeze(2)]
            return scatter_sequence([tensor], self.group, order)

        max_logits, shard_heads = cast("MaxLogits | None", kwargs.get("max_logits")), heads // head_shards
        arriving, leaving, outputs = gather(inputs[0]), None, list[Tensor]()
        for index in range(rounds):
            current = arriving
            if index + 1 < rounds:
                arriving = gather(inputs[index + 1])
            if max_logits is not None:
                kwargs["max_logits"] = max_logits.heads((rank * rounds + index) * shard_heads, shard_heads)
            out = self.core(*current(), *args, **kwargs)
            previous, leaving = leaving, scatter(out.reshape(*out.shape[:2], shard_heads, -1))
            outputs += previous() if previous else []
        assert leaving is not None
        outputs += leaving()
        joined = torch.stack(outputs, dim=3).flatten(2, 4)
        return joined if out.dim() == 4 else joined.flatten(2)
