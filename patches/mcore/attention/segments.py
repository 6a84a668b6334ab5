"""An attention layer over packed documents, a few whole documents at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from megatron.core.transformer.attention import Attention, SelfAttention
from megatron.core.transformer.multi_latent_attention import MLASelfAttention
from torch import Tensor, nn

from yunmo_megatron.sequence import Documents, Segment, plan_segments
from yunmo_patches.mcore.memory.replay import forward_in_pieces, is_quantized
from yunmo_patches.mcore.memory.segment_call import SegmentCall, Segmenter
from yunmo_patches.mcore.packing import documents_of

_QUANTIZED_TOKENS = 32
"""A segment is padded to a multiple of this for FP8's matrix products."""


@dataclasses.dataclass
class AttentionSegmenter(Segmenter):
    segment_tokens: int

    def segments(self, mixer: nn.Module, documents: Documents | None, tokens: int) -> list[Segment]:
        is_attention = isinstance(mixer, SelfAttention | MLASelfAttention)
        return attention_segments(documents, self.segment_tokens) if is_attention else []


def attention_segments(documents: Documents | None, segment_tokens: int) -> list[Segment]:
    """Whole documents, up to `segment_tokens` together; empty if all tokens fit in one segment.

    A single longer document is a segment too. So whether a layer is replayed, which decides the order in which its
    weights get their gradients, is the same on ranks with different documents.
    """
    if documents is None or not 0 < segment_tokens < documents.total:
        return []
    return documents.cached(
        ("attention", segment_tokens), lambda: plan_segments(documents.bounds, segment_tokens, split_documents=False)
    )


def attend_by_segments(
    forward: Callable[..., Any],
    layer: Attention,
    hidden: Tensor,
    segment_tokens: int,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`forward(layer, hidden, *args, **kwargs)`, for `hidden` of `[tokens, 1, width]`."""
    call, packed = kwargs.pop(SegmentCall.KEYWORD, None), kwargs["packed_seq_params"]
    documents = documents_of(packed)
    segments = attention_segments(documents, segment_tokens)
    if documents is None or not segments:
        return forward(layer, hidden, *args, **kwargs)

    def attend(rows: slice, part: Tensor) -> tuple[Tensor, Tensor | None]:
        window, tokens = documents.window(rows.start, rows.stop), len(part)
        if padding := -tokens % _QUANTIZED_TOKENS * is_quantized(layer.config):  # each a document of one token
            window, part = (
                Documents.from_lengths([*window.lengths, *[1] * padding]),
                F.pad(part, (0, 0, 0, 0, 0, padding)),
            )
        edges = window.tagged(part.device)
        window_packing = dataclasses.replace(
            packed,
            cu_seqlens_q=edges,
            cu_seqlens_kv=edges,
            cu_seqlens_q_padded=None,
            cu_seqlens_kv_padded=None,
            total_tokens=None,
        )
        out, bias = forward(layer, part, *args, **kwargs | {"packed_seq_params": window_packing})
        return out[:tokens] if padding else out, bias

    if call:
        call.accept(documents)
        return attend(call.segment.rows, hidden)
    out = forward_in_pieces(layer, [hidden], [s.rows for s in segments], lambda rows, part: attend(rows, part)[0])
    return out, layer.linear_proj.bias if layer.config.add_bias_linear else None
