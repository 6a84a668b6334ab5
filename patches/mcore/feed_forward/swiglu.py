"""Which of Megatron's MLPs the fused SwiGLU paths can stand in for."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from torch import Tensor

from yunmo_megatron import Settings, hopper
from yunmo_patches.mcore.guard import is_hooked


def swiglu_obstacle(mlp: Any, settings: Settings) -> str | None:
    """What sets this MLP apart from a bf16 SwiGLU block that adds its weights' gradients to their buffers."""
    config, linears = mlp.config, (type(mlp.linear_fc1), type(mlp.linear_fc2))
    clamped = config.activation_func_clamp_value, config.activation_func_tanh_clamp_scale
    swiglu = config.gated_linear_unit and config.activation_func is F.silu and not config.glu_linear_offset
    if linears != (ColumnParallelLinear, RowParallelLinear):
        return "not Megatron's own linear layers"
    for present, name in (
        (not config.gradient_accumulation_fusion, "no gradient-accumulation fusion"),
        (mlp.linear_fc1.weight.dtype != torch.bfloat16 or config.fp8 or config.fp4, "not bf16"),
        (not swiglu or clamped != (None, None) or config.add_bias_linear, "not plain SwiGLU"),
    ):
        if present:
            return name
    if mlp.linear_fc1.gtp_remat_size > 1 or settings.state.get("fsdp"):
        return "sharded weights"
    return "widths that are no multiples of 8" if any(size % 8 for size in mlp.linear_fc2.weight.shape) else None


def obstacle_to_products(mlp: Any, x: Tensor, settings: Settings) -> str | None:
    """Why the activation cannot run inside the matrix products, if so."""
    for present, name in (
        (not settings.options["swiglu_in_products"], "as set"),
        (mlp.tp_group.size() > 1, "tensor parallelism"),
        (mlp.config.activation_func_fp8_input_store, "its input is stored in FP8"),
        (mlp.config.batch_invariant_mode, "batch-invariant mode"),
        (is_hooked(mlp.linear_fc1) or is_hooked(mlp.linear_fc2), "hooks on the linear layers"),
    ):
        if present:
            return name
    return hopper.obstacle(x.device, x.dtype) or swiglu_obstacle(mlp, settings)
