"""Megatron's MLP and Transformer Engine's grouped experts, one chunk of tokens at a time."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import TEGroupedMLP
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from yunmo_megatron import Settings
from yunmo_patches.mcore.memory.replay import aligned_rows, forward_in_pieces
from yunmo_patches.mcore.tp2d.modules import GridLinear


class ChunksInProducts(NamedTuple):
    """Offered by `chunked-ffn`, so that grouped products which go by chunks themselves can say so in its name."""

    settings: Settings


def mlp_by_chunks(
    forward: Callable[..., Any],
    settings: Settings,
    mlp: MLP,
    hidden: Tensor,
    routing_weights: Tensor | None,
    kwargs: dict[str, object],
) -> tuple[Tensor, Tensor | None]:
    """`hidden` is `[s, b, width]`; for one routed expert, `[tokens, width]`, with a routing weight for each token.

    An expert comes after the router, so routing and its losses still see whole sequences.
    """
    gathered = mlp.tp_group.size() if mlp.config.sequence_parallel and routing_weights is None else 1
    rows = max(1, settings.engine.feed_forward_chunk_tokens // (hidden.shape[1:-1].numel() * gathered))
    rows = aligned_rows(rows, mlp.config) * (mlp.linear_fc1.grid.y if isinstance(mlp.linear_fc1, GridLinear) else 1)
    if len(hidden) <= rows:
        return forward(mlp, hidden, routing_weights, **kwargs)
    settings.mark_fired("chunk_mlp")
    ensure_params_ready(mlp.parameters())
    out = forward_in_pieces(
        mlp,
        [hidden, routing_weights],
        rows,
        lambda _, x, weights: forward(mlp, x, weights, **kwargs)[0],
        serial_backward=settings.engine.feed_forward_serial_backward,
    )
    # The layer adds a dense block's bias itself; an expert has added its own.
    return out, mlp.linear_fc2.bias if mlp.config.add_bias_linear and routing_weights is None else None


def experts_by_chunks(
    forward: Callable[..., Any],
    settings: Settings,
    experts: TEGroupedMLP,
    tokens: Tensor,
    counts: Tensor,
    routing_weights: Tensor,
) -> tuple[Tensor, None]:
    """`tokens` is `[rows, width]`, sorted by expert, and `counts` says how many rows each expert has."""
    rows = aligned_rows(settings.engine.feed_forward_chunk_tokens, experts.config)
    if len(tokens) <= rows:
        return forward(experts, tokens, counts, routing_weights)
    settings.mark_fired("chunk_grouped_experts")
    ensure_params_ready(experts.parameters())
    edges = torch.nn.functional.pad(torch.as_tensor(counts).cpu().cumsum(0), (1, 0))

    def run_chunk(chunk: slice, x: Tensor, weights: Tensor) -> Tensor:
        return forward(experts, x, edges.clamp(chunk.start, chunk.stop).diff(), weights)[0]

    serial = settings.engine.feed_forward_serial_backward
    return forward_in_pieces(experts, [tokens, routing_weights], rows, run_chunk, serial_backward=serial), None


def manages_activations(experts: TEGroupedMLP, settings: Settings, buffers: list[object]) -> bool:
    """Whether Megatron recomputes, offloads or places these experts' activations itself. The patch is then idle."""
    offloads = experts.config.fine_grained_activation_offloading
    if managed := bool(any(buffer is not None for buffer in buffers) or experts.activation_recompute or offloads):
        settings.mark_idle("chunk_grouped_experts", "Megatron manages these experts' activations itself")
    return managed
