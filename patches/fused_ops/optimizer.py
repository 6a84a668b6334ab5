"""The optimizer's passes over memory: Adam, the gradient norm, and scaling the gradients."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from torch import Tensor

changes = Changes()
changes.rewrite(
    "megatron.core.optimizer:_get_megatron_optimizer_based_on_param_groups",
    "adam_cls = torch.optim.AdamW if config.decoupled_weight_decay else torch.optim.Adam",
    after="kwargs['fused'] = True",
    name="fused_adam",
)


@changes.replace("megatron.core.utils:local_multi_tensor_l2_norm")
def gradient_norm_on_device(
    settings: Settings,
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    per_tensor: bool,
    *args: object,
) -> tuple[Tensor, None]:
    """Stock brings each tensor's norm to the host by itself, and waits for the GPU each time."""
    import torch

    norms = torch._foreach_norm([tensor for tensors in tensor_lists for tensor in tensors], dtype=torch.float32)
    return torch.stack(norms).norm().view(1), None


@changes.wrap("megatron.core.utils:local_multi_tensor_scale")
def clip_gradients_in_place(
    original: Callable[..., None],
    settings: Settings,
    chunk_size: int,
    noop_flag: Tensor,
    tensor_lists: list[list[Tensor]],
    scale: float,
) -> None:
    import torch

    if tensor_lists[0] is not tensor_lists[1]:
        original(chunk_size, noop_flag, tensor_lists, scale)
    elif tensor_lists[0]:
        torch._foreach_mul_(tensor_lists[0], scale)


@changes.rewrite(
    "megatron.core.distributed.param_and_grad_buffer:_ParamAndGradBuffer.scale_gradients",
    "self.grad_data *= buffer_scale",
    becomes="scale_gradient_buffer(self.grad_data, buffer_scale)",
)
def scale_gradient_buffer(settings: Settings, buffer: Tensor, factor: Tensor) -> None:
    """Multiplying by a broadcast tensor, as stock does, runs at half the memory's speed."""
    import torch

    if buffer.dtype == factor.dtype and buffer.device == factor.device:
        torch._foreach_mul_([buffer], factor.reshape(()))
    else:
        buffer *= factor
