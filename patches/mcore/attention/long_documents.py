"""Letting one of Megatron's attention layers take a segment from the middle of a document."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.attention import Attention, SelfAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor

from yunmo_megatron.attention import MaxLogits
from yunmo_megatron.attention.block import Block
from yunmo_megatron.attention.history import History
from yunmo_megatron.sequence import Segment
from yunmo_patches.mcore.attention.core import CAUSAL, CoreAttention
from yunmo_patches.mcore.packing import documents_of

type Tables = Tensor | tuple[Tensor | None, ...] | None
"""A layer's `rotary_pos_emb`: one table, or one for the queries and one for the keys."""


def why_documents_stay_whole(layer: Attention) -> str | None:
    """What keeps this layer from going by segments inside a document, or None."""
    config, is_mla = layer.config, isinstance(layer, MLASelfAttention)
    for present, name in (
        (type(layer) not in (SelfAttention, MLASelfAttention), f"a {type(layer).__name__}"),
        (not isinstance(layer.core_attention, CoreAttention), "another core attention than ours"),
        (layer.attn_mask_type not in CAUSAL, "a mask that is not causal"),
        (config.context_parallel_size > 1 or (config.sequence_parallel and layer.tp_group.size() > 1), "a shard"),
        (config.attention_dropout, "attention dropout"),
        (config.mrope_section is not None, "multimodal rotary"),
        (config.fused_single_qkv_rope or (is_mla and config.apply_rope_fusion), "a fused rotary kernel"),
    ):
        if present:
            return name
    return None


@contextmanager
def inside_document(
    layer: Attention, history: History, segment: Segment, rows: int, kwargs: dict[str, Any]
) -> Iterator[dict[str, Any]]:
    """Yield the arguments with which the layer takes `segment`, padded to `rows`, as an unpacked sequence.

    Meanwhile its rotary positions go on from the earlier segments, and its core attention sees their keys.
    """
    core, tokens, offset = layer.core_attention, segment.stop - segment.start, segment.start - history.tokens.start
    is_sample = kwargs.get("packed_seq_params") is None  # only then does every step have the same shapes

    def attend(q: Tensor, k: Tensor, v: Tensor, max_logits: MaxLogits | None = None) -> Tensor:
        scale = q.shape[-1] ** -0.5 if core.scale is None else core.scale
        block = Block(scale=scale, causal=True, window=core.window, recurring=is_sample, own_kernels=core.own_kernels)
        out = history.attend(range(segment.start, segment.stop), q[:tokens], k[:tokens], v[:tokens], block, max_logits)
        return _padded(out, rows)

    first_row = segment.start if has_row_for_each_token(kwargs) else offset
    tables = rotary_rows(kwargs.get("rotary_pos_emb"), slice(first_row, first_row + tokens), rows)
    with ExitStack() as stack:
        if isinstance(layer, MLASelfAttention):  # it makes its own table
            stack.enter_context(layer.rotary_pos_emb.register_forward_pre_hook(lambda _, given: (*given, offset)))
        stack.callback(setattr, core, "in_document", None)
        core.in_document = attend
        yield kwargs | {"packed_seq_params": None, "rotary_pos_emb": tables}


def has_row_for_each_token(kwargs: dict[str, Any]) -> bool:
    """Whether the rotary table in a packed call's arguments runs on across its documents, as a multimodal one does.

    Megatron assumes that of any table that is longer than the longest document; others start anew with each.
    """
    tables, packed = kwargs.get("rotary_pos_emb"), kwargs.get("packed_seq_params")
    table, documents = tables[0] if isinstance(tables, tuple) else tables, documents_of(packed)
    if table is None or packed is None or documents is None:
        return False
    longest = packed.max_seqlen_q
    return len(table) == documents.total if longest is None else len(table) >= max(documents.total, longest + 1)


def rotary_rows(tables: Tables, part: slice, rows: int) -> Tables:
    """That part of each table, padded to `rows`."""
    if isinstance(tables, tuple):
        return tuple(table if table is None else _padded(table[part], rows) for table in tables)
    return tables if tables is None else _padded(tables[part], rows)


def _padded(x: Tensor, rows: int) -> Tensor:
    return x if len(x) == rows else F.pad(x, (0, 0, 0, 0, 0, 0, 0, rows - len(x)))
