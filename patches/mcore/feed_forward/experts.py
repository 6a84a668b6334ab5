"""Megatron's loop over experts as two grouped matrix products."""

from functools import partial
from weakref import WeakSet

import torch
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.transformer.mlp import MLP
from megatron.core.transformer.moe.experts import SequentialMLP
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from yunmo_megatron import Settings
from yunmo_megatron.fused.experts import grouped_linear
from yunmo_megatron.sequence.documents import upload
from yunmo_patches.mcore.feed_forward.swiglu import why_not_plain_swiglu
from yunmo_patches.mcore.guard import is_hooked, why_not_bypass


class ExpertsWithoutOverlap(WeakSet[SequentialMLP]):
    """Experts whose data-parallel wrapper does not overlap its reduction, and so need not hear of each gradient."""


def why_one_by_one(experts: SequentialMLP, settings: Settings, in_chunks: bool = False) -> str | None:
    """Why each of these experts has to be called, in any precision, if so. `in_chunks`: the caller can chunk."""
    for present, name in (
        (settings.engine.feed_forward_chunk_tokens > 0 and not in_chunks, "feed-forward chunks"),
        (experts.config.moe_apply_probs_on_input, "probabilities on the input"),
        (
            any(type(mlp) is not MLP or is_hooked(mlp) for mlp in experts.local_experts),
            "hooks or adapters on an expert",
        ),
    ):
        if present:
            return name
    return None


def why_not_grouped(experts: SequentialMLP, settings: Settings, in_chunks: bool = False) -> str | None:
    """Why these experts cannot run as grouped products in bf16, if so."""
    if reason := why_one_by_one(experts, settings, in_chunks) if settings.options["grouped_experts"] else "as set":
        return reason
    mlps = list(experts.local_experts)
    linears = (linear for mlp in mlps for linear in mlp._modules.values())
    return why_not_bypass(linears, settings) or why_not_plain_swiglu(mlps[0])


def weights_of(experts: SequentialMLP) -> tuple[list[Tensor], ...]:
    """All experts' first weights, and their second."""
    return tuple(
        [mlp._modules[name]._parameters["weight"] for mlp in experts.local_experts]  # getattr on a module is slow
        for name in ("linear_fc1", "linear_fc2")
    )


def run_grouped(
    experts: SequentialMLP, tokens: Tensor, counts: Tensor, probabilities: Tensor, settings: Settings
) -> Tensor:
    """`tokens` is `[rows, width]`, sorted by expert, and `counts` says how many rows each expert has."""
    first, second = weights_of(experts)
    linear = partial(grouped_linear, notify=experts not in settings.store(ExpertsWithoutOverlap))
    ensure_params_ready([*first, *second])
    ends = counts.cumsum(0, dtype=torch.int32)
    ends = ends if ends.is_cuda else upload(ends, tokens.device)
    active = weighted_bias_swiglu_impl(linear(tokens, first, ends), None, probabilities.unsqueeze(-1))
    return linear(active, second, ends)
