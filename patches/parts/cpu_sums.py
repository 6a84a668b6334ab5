"""Long sums that PyTorch's CPU kernels take far less precisely than its GPU kernels do."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from torch import Tensor

changes = Changes()


@changes.wrap("torch.nn.functional:embedding", proof=False)
@changes.wrap("torch.nn.functional:layer_norm", proof=False)
def sum_gradients_in_fp32(
    original: Callable[..., Tensor], settings: Settings, *args: object, **kwargs: object
) -> Tensor:
    """These two sum a 16-bit weight's gradient in 16 bits, which puts it off by percents."""
    from torch import Tensor

    floats = [own for own in args if isinstance(own, Tensor) and own.is_floating_point()]
    if not any(own.itemsize == 2 and own.requires_grad for own in floats):
        return original(*args, **kwargs)
    settings.mark_fired("sum_gradients_in_fp32")
    wide = (own.float() if isinstance(own, Tensor) and own.is_floating_point() else own for own in args)
    return original(*wide, **kwargs).to(floats[0].dtype)


@changes.before("megatron.core.utils:local_multi_tensor_l2_norm", "tensor_lists")
def take_norms_in_fp64(arguments: dict[str, Any], settings: Settings) -> None:
    """In fp32 the norm of a million entries comes out 0.004% too small, and that of fifty million 0.3%."""
    import torch

    arguments["tensor_lists"] = [
        [own.norm(dtype=torch.float64) for own in tensors] for tensors in arguments["tensor_lists"]
    ]
