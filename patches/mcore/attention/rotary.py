"""Choosing the rows of a rotary table, `[positions, 1, 1, d]`, that belong to the tokens at hand."""

import torch
import torch.distributed as dist
from megatron.core.transformer.attention import Attention, SelfAttention
from torch import Tensor

from yunmo_megatron.sequence import Documents, zigzag_shard
from yunmo_megatron.sequence.zigzag import zigzag_order


def fit_plain_table(table: Tensor, tokens: int, group: dist.ProcessGroup | None) -> Tensor:
    """`tokens` is this rank's count. Under context parallelism the table is this rank's shard of a longer one."""
    if len(table) == tokens:
        return table
    _check_covers(table, tokens)
    if group is None or group.size() == 1:
        return table[:tokens]
    fitted = vars(table).setdefault("_fitted", {})
    if tokens not in fitted:
        # A shard of a longer table holds other positions altogether, so the whole has to be put together.
        shards = table.new_empty(group.size() * len(table), *table.shape[1:])
        dist.all_gather_into_tensor(shards, table.contiguous(), group)
        if torch.equal(shards[: len(table)], shards[-len(table) :]):  # every rank had the whole table already
            whole = table
        else:
            whole = shards[zigzag_order(len(shards), group.size(), table.device)[1]]
        _check_covers(whole, tokens * group.size())
        fitted.clear()
        fitted[tokens] = zigzag_shard(whole[: tokens * group.size()], group.rank(), group.size())
    return fitted[tokens]


def fit_packed_table(table: Tensor, cu_seqlens: Tensor, longest: int | None) -> tuple[Tensor, int]:
    """Megatron restarts positions at each document only if the table is no longer than the longest of them."""
    if longest is None or len(table) < longest:
        longest = max(Documents.of(cu_seqlens).lengths)
    _check_covers(table, longest)
    return table[:longest], longest


def rows_for_sample_shard(table: Tensor, documents: Documents, group: dist.ProcessGroup) -> Tensor:
    """A row for each of this rank's tokens, where the whole packed sample is zigzagged."""
    _check_covers(table, max(documents.lengths))
    key = "shard positions", group.rank(), group.size(), table.device
    return table[documents.cached(key, lambda: zigzag_shard(documents.positions(table.device), *key[1:3]))]


def has_plain_rotary(layer: Attention, tables: tuple[Tensor | None, Tensor | None] | None) -> bool:
    """Whether Q and K go from the layer's fused projection straight to a rotation by one ordinary table."""
    if type(layer) is not SelfAttention or tables is None or tables[0] is None or tables[0] is not tables[1]:
        return False
    config, plain_table = layer.config, tables[0].shape[1:3] == (1, 1) and tables[0].numel() > 0
    return plain_table and not (
        layer._has_qk_norm()
        or config.attention_output_gate
        or config.rotary_interleaved
        or config.multi_latent_attention
        or config.apply_rope_fusion
        or config.fused_single_qkv_rope
        or config.flash_decode
        or config.test_mode
        or config.num_query_groups < layer.world_size
    )


def _check_covers(table: Tensor, tokens: int) -> None:
    if len(table) < tokens:
        raise ValueError(f"the rotary table has {len(table)} rows, too few for a sequence of {tokens} tokens")
