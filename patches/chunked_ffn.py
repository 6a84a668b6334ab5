"""Run each feed-forward block, experts included, one chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Patch, Settings
from yunmo_patches import MEGATRON, MLP, MODEL, VALIDATE_ARGS
from yunmo_patches.mcore.arguments import refuse, refuse_sharded_weights

if TYPE_CHECKING:
    from torch import Tensor

patch = Patch(
    "chunked-ffn",
    order=50,
    requires=["compat"],
    refuses=["fp8", "fp4", "tp-comm-overlap", "delay-wgrad-compute"],
    supports=MEGATRON,
    precedes=MODEL,
    enabled_by=lambda engine: engine.feed_forward_chunk_tokens > 0,
    engine_defaults={"feed_forward_chunk_tokens": 8192},
    engine_off={"feed_forward_chunk_tokens": 0, "feed_forward_serial_backward": False},
)


@patch.before(VALIDATE_ARGS, "args", proof=False)
def check_flags(arguments: dict[str, Any], settings: Settings) -> None:
    refuse_sharded_weights(arguments["args"], settings)
    refuse(arguments["args"], settings, *patch.refuses)


@patch.wrap(f"{MLP}.forward", proof=False)
def run_by_chunks(
    original: Callable[..., Any],
    settings: Settings,
    self: Any,
    hidden_states: Tensor,
    per_token_scale: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    """An expert is an MLP too, and comes after the router, so routing and its losses see whole sequences."""
    from megatron.core.utils import ensure_params_ready

    from yunmo_megatron.memory import chunked_forward
    from yunmo_patches.mcore.memory.recompute import snapshot_random_streams

    gathered = self.tp_group.size() if self.config.sequence_parallel and per_token_scale is None else 1
    rows = max(1, settings.engine.feed_forward_chunk_tokens // (hidden_states.shape[1:-1].numel() * gathered))
    if len(hidden_states) <= rows:
        return original(self, hidden_states, per_token_scale, **kwargs)
    settings.mark_fired()
    ensure_params_ready(self.parameters())
    out = chunked_forward(
        self,
        [hidden_states, per_token_scale],
        rows,
        serial_backward=settings.engine.feed_forward_serial_backward,
        forward=lambda _, x, scale: original(self, x, scale, **kwargs)[0],
        snapshot=snapshot_random_streams,
    )
    # The layer adds a dense block's bias itself; an expert has added its own.
    return out, self.linear_fc2.bias if self.config.add_bias_linear and per_token_scale is None else None
