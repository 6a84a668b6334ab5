"""An attention layer a segment at a time: a few whole documents, or a part of a long one."""

import dataclasses
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar

import torch.nn.functional as F
from megatron.core.transformer.attention import Attention
from torch import Tensor, nn

from yunmo_megatron import Settings
from yunmo_megatron.attention.history import History
from yunmo_megatron.sequence import Documents, Segment, plan_segments
from yunmo_patches.mcore.attention.long_documents import (
    has_row_for_each_token,
    inside_document,
    rotary_rows,
    why_documents_stay_whole,
)
from yunmo_patches.mcore.memory.replay import forward_in_pieces, is_quantized
from yunmo_patches.mcore.memory.segment_call import SegmentCall, Segmenter
from yunmo_patches.mcore.packing import documents_of

_QUANTIZED_TOKENS = 32
"""A segment is padded to a multiple of this for FP8's matrix products."""
_MEMORY_SWITCHES = (
    *("checkpoint_core_attention", "recompute_up_proj"),
    *("offload_qkv_linear", "offload_core_attention", "offload_attn_proj"),
)


@dataclasses.dataclass
class AttentionSegmenter(Segmenter):
    segment_tokens: int
    revisits: ClassVar[bool] = True

    def segments(self, mixer: nn.Module, documents: Documents | None, tokens: int) -> list[Segment]:
        if not isinstance(mixer, Attention) or why_not_by_segments(mixer):
            return []
        if why_documents_stay_whole(mixer):
            return attention_segments(documents, self.segment_tokens)
        return attention_segments(documents or Documents((0, tokens)), self.segment_tokens, split_documents=True)


def why_not_by_segments(layer: Attention) -> str | None:
    """What makes this layer take all of its documents at once, or None."""
    if layer.attention_type != "self":
        return "cross-attention"
    # Its loss is a mean over the tokens of a call, which each segment would add again. Layers also share its choices.
    return "sparse attention with an indexer" if hasattr(layer.core_attention, "indexer") else None


def report_segments(layer: Attention, settings: Settings) -> None:
    """Say how far this layer goes by segments."""
    if reason := why_not_by_segments(layer):
        settings.mark_idle("attention_segments", reason)
        settings.note(f"some layers take no segments ({reason})")
        return
    reason = why_documents_stay_whole(layer)
    settings.note(f"documents are not split ({reason})" if reason else "long documents by segments")
    settings.mark_fired("attention_segments")


def attention_segments(
    documents: Documents | None, segment_tokens: int, *, split_documents: bool = False
) -> list[Segment]:
    """Up to `segment_tokens` tokens together; empty if all tokens fit in one segment.

    A longer document that may not be split is a segment too. So whether a layer is replayed, which decides the order
    in which its weights get their gradients, is the same on ranks with different documents.
    """
    if documents is None or not 0 < segment_tokens < documents.total:
        return []
    return documents.cached(
        ("attention", segment_tokens, split_documents),
        lambda: plan_segments(documents.bounds, segment_tokens, split_documents=split_documents),
    )


def attend_by_segments(
    forward: Callable[..., Any],
    layer: Attention,
    hidden: Tensor,
    segment_tokens: int,
    args: tuple[object, ...],
    kwargs: dict[str, Any],
) -> tuple[Tensor, Tensor | None]:
    """`forward(layer, hidden, *args, **kwargs)`, for `hidden` of `[tokens, batch, width]`."""
    call, packed = kwargs.pop(SegmentCall.KEYWORD, None), kwargs.get("packed_seq_params")
    documents, shared = documents_of(packed), call.shared if call else {}
    whole = call.whole if call else documents or Documents((0, len(hidden)))
    segments = AttentionSegmenter(segment_tokens).segments(layer, documents, whole.total)
    if not segments or kwargs.get("inference_context") is not None:
        return forward(layer, hidden, *args, **kwargs)

    @_without_own_memory_saving(layer)
    def attend(segment: Segment, part: Tensor) -> tuple[Tensor, Tensor | None]:
        tokens = len(part)
        if padding := -tokens % _QUANTIZED_TOKENS * is_quantized(layer.config):
            part = F.pad(part, (0, 0, 0, 0, 0, padding))
        if segment.pauses or segment.resumes:
            document = range(*whole.around(segment.start))
            history = shared.setdefault(document, History(document))
            with inside_document(layer, history, segment, len(part), kwargs) as given:
                out, bias = forward(layer, part, *args, **given)
        else:
            out, bias = forward(layer, part, *args, **_for_whole_documents(whole, segment, part, kwargs))
        return out[:tokens] if padding else out, bias

    if call:
        call.accept(documents)
        return attend(call.segment, hidden)
    starting_at, revisited = {s.start: s for s in segments}, [s.rows for s in segments if s.pauses]
    out = forward_in_pieces(
        layer,
        [hidden],
        [s.rows for s in segments],
        lambda at, x: attend(starting_at[at.start], x)[0],
        revisited=revisited,
    )
    return out, layer.linear_proj.bias if layer.config.add_bias_linear else None


@contextmanager
def _without_own_memory_saving(layer: Attention) -> Iterator[None]:
    """Switch off Megatron's selective recompute and offloading inside this layer: a segment keeps nothing anyway.

    Its checkpoints cannot run within a replay, and both free the memory of tensors that later segments still read.
    """
    before = {name: True for name in _MEMORY_SWITCHES if getattr(layer, name, False)}
    vars(layer).update(dict.fromkeys(before, False))
    try:
        yield
    finally:
        vars(layer).update(before)


def _for_whole_documents(whole: Documents, segment: Segment, part: Tensor, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The layer's arguments for `part`: the tokens of `segment`, and padding, each token of which is a document."""
    window = whole.window(segment.start, segment.stop)
    if padding := len(part) - window.total:
        window = Documents.from_lengths([*window.lengths, *[1] * padding])
    fields: dict[str, Any] = dict.fromkeys(("cu_seqlens_q", "cu_seqlens_kv"), window.tagged(part.device))
    fields |= dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded", "total_tokens"))
    if has_row_for_each_token(kwargs):
        fields |= dict.fromkeys(("max_seqlen_q", "max_seqlen_kv"), max(window.lengths))
        kwargs = kwargs | {"rotary_pos_emb": rotary_rows(kwargs["rotary_pos_emb"], segment.rows, len(part))}
    return kwargs | {"packed_seq_params": dataclasses.replace(kwargs["packed_seq_params"], **fields)}
