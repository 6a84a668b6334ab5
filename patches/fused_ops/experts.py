"""A rank's experts as grouped matrix products, and their tokens gathered and summed without atomics."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import DATA_PARALLEL

if TYPE_CHECKING:
    from megatron.core.distributed import DistributedDataParallel
    from megatron.core.transformer.moe.experts import SequentialMLP
    from megatron.core.transformer.moe.moe_layer import MoELayer
    from torch import Tensor

changes = Changes()
_MOE = "megatron.core.transformer.moe"


@changes.after(f"{DATA_PARALLEL}.__init__", proof=False)
def skip_idle_gradient_hooks(wrapper: DistributedDataParallel, settings: Settings) -> None:
    """Unless it overlaps the reduction, this wrapper's hook has nothing to do for a gradient that is already added."""
    from megatron.core.transformer.moe.experts import SequentialMLP

    from yunmo_patches.mcore.feed_forward.experts import ExpertsWithoutOverlap

    if not wrapper.ddp_config.overlap_grad_reduce:
        settings.store(ExpertsWithoutOverlap).update(m for m in wrapper.modules() if isinstance(m, SequentialMLP))


@changes.wrap(f"{_MOE}.experts:SequentialMLP.forward", proof=False)
def grouped_experts(
    original: Callable[..., Any],
    settings: Settings,
    self: SequentialMLP,
    permuted_local_hidden_states: Tensor,
    tokens_per_expert: Tensor,
    permuted_probs: Tensor,
) -> Any:
    from yunmo_patches.mcore.feed_forward.experts import run_grouped, why_not_grouped
    from yunmo_patches.mcore.feed_forward.in_products import Experts

    if len(permuted_probs) and (fused := Experts.of(self, permuted_local_hidden_states, settings)):
        return fused.on_sorted_rows(permuted_local_hidden_states, tokens_per_expert, permuted_probs), None
    if reason := why_not_grouped(self, settings):
        settings.mark_idle("grouped_experts", reason)
    if reason or len(permuted_probs) == 0:
        return original(self, permuted_local_hidden_states, tokens_per_expert, permuted_probs)
    settings.mark_fired("grouped_experts")
    settings.note("grouped experts")
    return run_grouped(self, permuted_local_hidden_states, tokens_per_expert, permuted_probs, settings), None


@changes.before(f"{_MOE}.moe_layer:MoELayer.preprocess", "self", "hidden_states", proof=False)
def experts_in_products(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.feed_forward.in_products import choose_dispatcher

    choose_dispatcher(arguments["self"], arguments["hidden_states"], settings)


@changes.wrap(f"{_MOE}.moe_layer:MoELayer.routed_experts_compute", proof=False)
def experts_without_sorting(
    original: Callable[..., Any], settings: Settings, self: MoELayer, hidden_states: Tensor, probs: Tensor
) -> Any:
    from yunmo_patches.mcore.feed_forward.in_products import run_unsorted

    out = run_unsorted(self, hidden_states, probs, settings)
    return original(self, hidden_states, probs) if out is None else (out, None)


# Stock sums each token's experts with 16-bit atomics, in whatever order they come: forward here, backward in `permute`.
@changes.rewrite(
    f"{_MOE}.moe_utils:unpermute",
    "output_tokens.scatter_add_(0, sorted_indices.unsqueeze(1).expand(-1, hidden), permuted_tokens)",
    becomes="output_tokens = sum_expert_rows(permuted_tokens, sorted_indices, len(output_tokens))",
)
def sum_expert_rows(settings: Settings, outputs: Tensor, index: Tensor, tokens: int) -> Tensor:
    from yunmo_megatron.fused.rows import sum_rows

    return sum_rows(outputs, index, tokens)


@changes.rewrite(
    f"{_MOE}.moe_utils:permute",
    "tokens.index_select(0, sorted_indices)",
    becomes="gather_expert_rows(tokens, sorted_indices)",
)
def gather_expert_rows(settings: Settings, tokens: Tensor, index: Tensor) -> Tensor:
    from yunmo_megatron.fused.rows import take_rows

    return take_rows(tokens, index)
