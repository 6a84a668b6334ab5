"""An fp32 router without fp32 copies of the tokens."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    import torch
    from torch import Tensor

changes = Changes()


@changes.wrap("megatron.core.transformer.moe.moe_utils:router_gating_linear", proof=False)
def router_on_tensor_cores(
    original: Callable[..., Tensor],
    settings: Settings,
    inp: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    router_dtype: torch.dtype,
) -> Tensor:
    import torch

    from yunmo_megatron.fused.router import router_logits

    if bias is not None or router_dtype != torch.float32 or not inp.dtype == weight.dtype == torch.bfloat16:
        return original(inp, weight, bias, router_dtype)
    settings.mark_fired("router_on_tensor_cores")
    return router_logits(inp, weight)
