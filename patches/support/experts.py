"""Megatron's loop over experts as two grouped matrix products."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from megatron.core.tensor_parallel import ColumnParallelLinear
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from yunmo_megatron import Settings
from yunmo_megatron.fused.experts import grouped_linear
from yunmo_megatron.sequence.documents import upload


def obstacle(experts: Any, settings: Settings) -> str | None:
    """Why these experts have to run one by one, if so."""
    config, first = experts.config, experts.local_experts[0].linear_fc1
    clamped = config.activation_func_clamp_value, config.activation_func_tanh_clamp_scale
    swiglu = config.gated_linear_unit and config.activation_func is F.silu and not config.glu_linear_offset
    for present, name in (
        (not settings.options["grouped_experts"], "as set"),
        ("chunked-ffn" in settings.patches, "chunked-ffn"),
        (type(first) is not ColumnParallelLinear, "not Megatron's own linear layers"),
        (not config.gradient_accumulation_fusion, "no gradient-accumulation fusion"),
        (config.params_dtype != torch.bfloat16 or config.fp8 or config.fp4, "not bf16"),
        (not swiglu or clamped != (None, None) or config.add_bias_linear, "not plain SwiGLU"),
        (config.moe_apply_probs_on_input, "probabilities on the input"),
        (config.expert_gtp_weight_remat_size > 1, "sharded weights"),
        (len(first.weight) % 16 or first.weight.shape[1] % 8, "widths that are no multiples of 8"),
    ):
        if present:
            return name
    return None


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
