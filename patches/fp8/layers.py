"""Which layers multiply in FP8, and the blocks that run as a whole."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import DATA_PARALLEL, MLP, TRANSFORMER_LAYER, VALIDATE_ARGS
from yunmo_patches.checks.fp8 import fp8_notes
from yunmo_patches.fused_ops.experts import skip_idle_gradient_hooks

if TYPE_CHECKING:
    from megatron.core.transformer import mlp
    from megatron.core.transformer.moe.experts import SequentialMLP
    from megatron.core.transformer.transformer_layer import TransformerLayer
    from torch import Tensor

changes = Changes()
changes.uses("megatron.core.tensor_parallel.layers:ColumnParallelLinear._forward_impl", "input", "weight")
changes.uses("megatron.core.tensor_parallel.layers:RowParallelLinear._forward_impl", "input", "weight")
changes.after(f"{DATA_PARALLEL}.__init__", proof=False)(skip_idle_gradient_hooks)


@changes.before(VALIDATE_ARGS, "args", proof=False)
def take_over_flags(arguments: dict[str, Any], settings: Settings) -> None:
    """With these set, Megatron would call Transformer Engine, or route more tokens to fill its experts' blocks."""
    from yunmo_patches.mcore.fp8.layers import quantizer_of

    args = arguments["args"]
    args.fp8 = None
    args.fp8_output_proj = args.moe_router_padding_for_quantization = args.moe_router_padding_for_fp8 = False
    quantizer_of(settings)  # it refuses a card without FP8
    for note in fp8_notes(settings.run, settings.options) if settings.run else ():
        settings.note(note)


@changes.after(f"{TRANSFORMER_LAYER}.__init__", proof=False)
def fp8_projections(layer: TransformerLayer, settings: Settings) -> None:
    from yunmo_patches.mcore.fp8.layers import convert_projections

    convert_projections(layer, settings)


@changes.after(f"{TRANSFORMER_LAYER}.__init__", proof=False)
def norms_write_fp8(layer: TransformerLayer, settings: Settings) -> None:
    from yunmo_patches.mcore.fp8.layers import defer_norms

    defer_norms(layer, settings)


@changes.wrap(f"{MLP}.forward", proof=False)
def swiglu_writes_fp8(
    original: Callable[..., Any],
    settings: Settings,
    self: mlp.MLP,
    hidden_states: Tensor,
    per_token_scale: Tensor | None = None,
    **kwargs: object,
) -> Any:
    from yunmo_patches.mcore.fp8.feed_forward import run_block

    out = run_block(self, hidden_states, per_token_scale, settings)
    return original(self, hidden_states, per_token_scale, **kwargs) if out is None else (out, None)


@changes.wrap("megatron.core.transformer.moe.experts:SequentialMLP.forward", proof=False)
def grouped_fp8_experts(
    original: Callable[..., Any],
    settings: Settings,
    self: SequentialMLP,
    permuted_local_hidden_states: Tensor,
    tokens_per_expert: Tensor,
    permuted_probs: Tensor,
) -> Any:
    from yunmo_patches.mcore.fp8.feed_forward import run_experts

    inputs = permuted_local_hidden_states, tokens_per_expert, permuted_probs
    out = run_experts(self, *inputs, settings)
    return original(self, *inputs) if out is None else (out, None)


@changes.setup
def unsorted_fp8_experts(settings: Settings) -> Iterator[None]:
    """For `fused-ops`, which goes round the dispatcher's sorting."""
    from yunmo_patches.mcore.feed_forward.in_products import OtherExperts
    from yunmo_patches.mcore.fp8.feed_forward import on_unsorted_rows

    settings.offer(OtherExperts(partial(on_unsorted_rows, settings)))
    yield
