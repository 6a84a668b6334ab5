"""An attention layer over packed documents, some documents at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from yunmo_megatron.memory import chunked_forward
from yunmo_megatron.sequence import Documents, Segment, plan_segments
from yunmo_patches.mcore.memory.recompute import snapshot_random_streams
from yunmo_patches.mcore.memory.segment_call import take_turn
from yunmo_patches.mcore.packing import documents_of


def attention_segments(documents: Documents | None, segment_tokens: int) -> list[Segment]:
    """Empty if all tokens fit in one.

    A single long document does count. So whether a layer replays, which sets the order in which its weights get their
    gradients, is the same on ranks with different documents.
    """
    if documents is None or not 0 < segment_tokens < documents.total:
        return []
    return documents.cached(
        ("attention", segment_tokens), lambda: plan_segments(documents.bounds, segment_tokens, split_documents=False)
    )


def attend_by_segments(
    forward: Callable[..., Any], layer: Any, hidden: Tensor, segment_tokens: int, args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    packed = kwargs["packed_seq_params"]
    documents = documents_of(packed)
    segments = attention_segments(documents, segment_tokens)
    if documents is None or not segments:
        return forward(layer, hidden, *args, **kwargs)

    def attend(rows: slice, part: Tensor) -> tuple[Tensor, Tensor | None]:
        edges = documents.window(rows.start, rows.stop).tagged(part.device)
        own = dataclasses.replace(
            packed,
            cu_seqlens_q=edges,
            cu_seqlens_kv=edges,
            cu_seqlens_q_padded=None,
            cu_seqlens_kv_padded=None,
            total_tokens=None,
        )
        return forward(layer, part, *args, **kwargs | {"packed_seq_params": own})

    if turn := take_turn(layer, documents):
        return attend(turn.segment.rows, hidden)
    chunks = [segment.rows for segment in segments]
    bias = layer.linear_proj.bias if layer.config.add_bias_linear else None
    out = chunked_forward(
        layer, [hidden], chunks, forward=lambda *own: attend(*own)[0], snapshot=snapshot_random_streams
    )
    return out, bias
