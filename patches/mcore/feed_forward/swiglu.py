"""Which of Megatron's MLPs the fused SwiGLU paths can stand in for."""

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from yunmo_megatron import Settings, hopper
from yunmo_patches.mcore.guard import why_not_bypass


def is_plain_swiglu(config: TransformerConfig) -> bool:
    """Whether an MLP computes `silu(gate) * up`, with no bias, offset or clamp."""
    clamped = config.activation_func_clamp_value, config.activation_func_tanh_clamp_scale
    swiglu = config.gated_linear_unit and config.activation_func is F.silu and not config.glu_linear_offset
    return swiglu and clamped == (None, None) and not config.add_bias_linear


def why_not_plain_swiglu(mlp: MLP) -> str | None:
    """What sets this MLP's settings apart from a bf16 SwiGLU block that adds its weight gradients to `main_grad`."""
    config, weight = mlp.config, mlp.linear_fc2.weight
    for present, name in (
        (not config.gradient_accumulation_fusion, "no gradient-accumulation fusion"),
        (weight.dtype != torch.bfloat16, "not bf16"),
        (not is_plain_swiglu(config), "not plain SwiGLU"),
        (not config.bias_activation_fusion, "--no-bias-swiglu-fusion"),
        (any(size % 8 for size in weight.shape), "widths that are not multiples of 8"),
    ):
        if present:
            return name
    return None


def why_not_in_products(mlp: MLP, x: Tensor, settings: Settings) -> str | None:
    """Why the activation cannot run inside the matrix products, if so."""
    for present, name in (
        (not settings.options["swiglu_in_products"], "as set"),
        (mlp.tp_group.size() > 1, "tensor parallelism"),
        (mlp.config.activation_func_fp8_input_store, "its input is stored in FP8"),
        (mlp.config.batch_invariant_mode, "batch-invariant mode"),
    ):
        if present:
            return name
    linears = mlp.linear_fc1, mlp.linear_fc2
    return why_not_bypass(linears, settings) or hopper.obstacle(x.device, x.dtype) or why_not_plain_swiglu(mlp)
