"""An attention layer over packed documents, some documents at a time."""

import dataclasses
from collections.abc import Callable
from typing import Any

from torch import Tensor

from yunmo_megatron.memory import chunked_forward
from yunmo_megatron.sequence import plan_segments
from yunmo_patches.support.packing import documents_of
from yunmo_patches.support.turns import take_turn


def attend_by_segments(
    forward: Callable[..., Any], layer: Any, hidden: Tensor, segment_tokens: int, args: Any, kwargs: dict[str, Any]
) -> tuple[Tensor, Tensor | None]:
    packed = kwargs["packed_seq_params"]
    documents = documents_of(packed)
    if documents is None:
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
        return attend(slice(turn.segment.start, turn.segment.stop), hidden)
    segments = plan_segments(documents.bounds, segment_tokens, split_documents=False)
    if len(segments) == 1:
        return forward(layer, hidden, *args, **kwargs)
    chunks = [slice(segment.start, segment.stop) for segment in segments]
    bias = layer.linear_proj.bias if layer.config.add_bias_linear else None
    return chunked_forward(layer, [hidden], chunks, forward=lambda rows, part: attend(rows, part)[0]), bias
