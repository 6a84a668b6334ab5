"""Zero-centred norms on local layers. Stock has them only through Transformer Engine."""

from __future__ import annotations

from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from torch import nn

changes = Changes()
_TORCH_NORM, _NAME = "megatron.core.ops.norm.torch_norm:WrappedTorchNorm.__new__", "zero_centred_norms"

changes.rewrite(
    _TORCH_NORM,
    "assert not config.layernorm_zero_centered_gamma, f'zero_centered_gamma not supported by torch LayerNorm'",
    becomes="pass",
    name=_NAME,
)


@changes.rewrite(
    _TORCH_NORM,
    "instance.returns_residual = False",
    after="if config.layernorm_zero_centered_gamma: centre_on_zero(instance)",
    name=_NAME,
)
def centre_on_zero(settings: Settings, norm: nn.RMSNorm | nn.LayerNorm) -> None:
    from yunmo_patches.mcore import zero_centred_norm

    zero_centred_norm.centre_on_zero(norm)
