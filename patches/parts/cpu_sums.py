"""On a CPU, two of PyTorch's kernels sum a 16-bit weight's gradient in 16 bits, which puts it off by percents."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from torch import Tensor

changes = Changes()


@changes.wrap("torch.nn.functional:embedding", proof=False)
@changes.wrap("torch.nn.functional:layer_norm", proof=False)
def sum_gradients_in_fp32(
    original: Callable[..., Tensor], settings: Settings, *args: object, **kwargs: object
) -> Tensor:
    from torch import Tensor

    floats = [own for own in args if isinstance(own, Tensor) and own.is_floating_point()]
    if not any(own.itemsize == 2 and own.requires_grad for own in floats):
        return original(*args, **kwargs)
    settings.mark_fired("sum_gradients_in_fp32")
    wide = (own.float() if isinstance(own, Tensor) and own.is_floating_point() else own for own in args)
    return original(*wide, **kwargs).to(floats[0].dtype)
