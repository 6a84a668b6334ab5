"""Megatron's loop over experts as two grouped matrix products."""

from functools import partial
from typing import Any

import torch
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from yunmo_megatron import Settings
from yunmo_megatron.fused.experts import grouped_linear
from yunmo_megatron.sequence.documents import upload
from yunmo_patches.mcore.feed_forward.swiglu import swiglu_obstacle


def obstacle(experts: Any, settings: Settings) -> str | None:
    """Why these experts have to run one by one, if so."""
    for present, name in (
        (not settings.options["grouped_experts"], "as set"),
        ("chunked-ffn" in settings.patches, "chunked-ffn"),
        (experts.config.moe_apply_probs_on_input, "probabilities on the input"),
        (experts.config.expert_gtp_weight_remat_size > 1, "sharded weights"),
    ):
        if present:
            return name
    return swiglu_obstacle(experts.local_experts[0], settings)


def run_grouped(experts: Any, tokens: Tensor, counts: Tensor, probabilities: Tensor) -> Tensor:
    first, second = (
        [one._modules[name]._parameters["weight"] for one in experts.local_experts]  # plain attributes are slow
        for name in ("linear_fc1", "linear_fc2")
    )
    linear = partial(grouped_linear, notify=getattr(experts, "yunmo_hooks_wait", True))
    ensure_params_ready([*first, *second])
    ends = counts.cumsum(0, dtype=torch.int32)
    ends = ends if ends.is_cuda else upload(ends, tokens.device)
    active = weighted_bias_swiglu_impl(linear(tokens, first, ends), None, probabilities.unsqueeze(-1))
    return linear(active, second, ends)
