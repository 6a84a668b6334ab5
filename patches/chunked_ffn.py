"""Run each feed-forward block, experts included, one chunk of tokens at a time."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Options, Patch, Settings
from yunmo_patches import MEGATRON, MLP, MODEL

if TYPE_CHECKING:
    from megatron.core.transformer import mlp
    from megatron.core.transformer.moe.experts import TEGroupedMLP
    from torch import Tensor

    from yunmo_megatron.planning.stage import Stage

patch = Patch(
    "chunked-ffn",
    order=50,
    requires=["compat"],
    refuses=[
        *("fp4-format", "fp8-param-gather", "tp-comm-overlap", "use-transformer-engine-op-fuser", "moe-paged-stash"),
        *("delay-wgrad-compute", "overlap-dispatch-backward-with-experts-wgrad", "moe-use-grouped-tensor"),
    ],
    supports=MEGATRON,
    precedes=MODEL,
    enabled_by=lambda engine: engine.feed_forward_chunk_tokens > 0,
    engine_defaults={"feed_forward_chunk_tokens": 8192},
    engine_off={"feed_forward_chunk_tokens": 0, "feed_forward_serial_backward": False},
    saves_memory={40: "--patch chunked-ffn --set engine.feed_forward_serial_backward=true"},
)
patch.check(lambda run, options: patch.refusals(run.weight_sharding_flags))


@patch.estimate
def estimate_chunks(stage: Stage, options: Options) -> None:
    stage.execution.mlp_chunk_tokens = stage.run.engine.feed_forward_chunk_tokens
    stage.execution.mlp_replays_chunks = stage.run.engine.feed_forward_serial_backward


@patch.setup
def chunk_expert_products(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.feed_forward.chunks import ChunksInProducts

    settings.offer(ChunksInProducts(settings))
    yield


@patch.wrap(f"{MLP}.forward", proof=False)
def chunk_mlp(
    original: Callable[..., Any],
    settings: Settings,
    self: mlp.MLP,
    hidden_states: Tensor,
    per_token_scale: Tensor | None = None,
    **kwargs: object,
) -> Any:
    from yunmo_patches.mcore.feed_forward.chunks import mlp_by_chunks

    return mlp_by_chunks(original, settings, self, hidden_states, per_token_scale, kwargs)


@patch.wrap("megatron.core.transformer.moe.experts:TEGroupedMLP.forward", proof=False)
def chunk_grouped_experts(
    original: Callable[..., Any],
    settings: Settings,
    self: TEGroupedMLP,
    permuted_local_hidden_states: Tensor,
    tokens_per_expert: Tensor,
    permuted_probs: Tensor,
    *args: object,
    **kwargs: object,
) -> Any:
    from yunmo_patches.mcore.feed_forward.chunks import experts_by_chunks, manages_activations

    inputs = permuted_local_hidden_states, tokens_per_expert, permuted_probs
    if manages_activations(self, settings, [*args, *kwargs.values()]):
        return original(self, *inputs, *args, **kwargs)
    return experts_by_chunks(original, settings, self, *inputs)
