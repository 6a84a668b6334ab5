"""An attention layer a segment at a time: a few whole documents, or a part of a long one."""

import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer.attention import Attention
from torch import Tensor, nn

from yunmo_megatron.attention.history import History
from yunmo_megatron.sequence import Documents, Segment, plan_segments
from yunmo_patches.mcore.attention.long_documents import inside_document, why_documents_stay_whole
from yunmo_patches.mcore.memory.replay import forward_in_pieces, is_quantized
from yunmo_patches.mcore.memory.segment_call import SegmentCall, Segmenter
from yunmo_patches.mcore.packing import documents_of

_QUANTIZED_TOKENS = 32
"""A segment is padded to a multiple of this for FP8's matrix products."""


@dataclasses.dataclass
class AttentionSegmenter(Segmenter):
    segment_tokens: int
    revisits: ClassVar[bool] = True

    def segments(self, mixer: nn.Module, documents: Documents | None, tokens: int) -> list[Segment]:
        if not isinstance(mixer, Attention) or mixer.attention_type != "self":
            return []
        if why_documents_stay_whole(mixer):
            return attention_segments(documents, self.segment_tokens)
        return attention_segments(documents or Documents((0, tokens)), self.segment_tokens, split_documents=True)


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
            packing = _packing_of(whole.window(segment.start, segment.stop), padding, packed, part.device)
            out, bias = forward(layer, part, *args, **kwargs | {"packed_seq_params": packing})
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


def _packing_of(window: Documents, padding: int, packed: Any, device: torch.device) -> PackedSeqParams:
    """Each token of the `padding` is a document."""
    edges = (Documents.from_lengths([*window.lengths, *[1] * padding]) if padding else window).tagged(device)
    unpadded = dict.fromkeys(("cu_seqlens_q_padded", "cu_seqlens_kv_padded", "total_tokens"))
    return dataclasses.replace(packed, cu_seqlens_q=edges, cu_seqlens_kv=edges, **unpadded)
