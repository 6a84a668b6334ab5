"""Zero-centred norms and an fp32 residual on local layers. Stock has them only through Transformer Engine."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import DELTA_LAYER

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


@changes.rewrite(
    _TORCH_NORM,
    "instance = norm_cls(normalized_shape=hidden_size, eps=eps)",
    after="if config.fp32_residual_connection and hidden_size == config.hidden_size: narrow_the_residual(instance)",
)
def narrow_the_residual(settings: Settings, norm: nn.RMSNorm | nn.LayerNorm) -> None:
    """Transformer Engine's norms cast their input to their weight's type, and Megatron's layers count on that."""
    from yunmo_patches.mcore.norms import to_weights_type

    norm.register_forward_pre_hook(to_weights_type)


@changes.before(f"{DELTA_LAYER}.__init__", "self", "config", "submodules", proof=False)
def plain_gdn_output_norm(arguments: dict[str, Any], settings: Settings) -> None:
    from megatron.core.ssm.gated_delta_net.gdn import GatedDeltaNet
    from megatron.core.transformer.spec_utils import ModuleSpec

    from yunmo_patches.mcore.zero_centred_norm import WithPlainScale

    exempt = settings.model.gdn_plain_output_norm and isinstance(arguments["self"], GatedDeltaNet)
    if exempt and arguments["config"].layernorm_zero_centered_gamma:
        settings.mark_fired("plain_gdn_output_norm")
        norm = ModuleSpec(module=WithPlainScale, params={"spec": arguments["submodules"].out_norm})
        arguments["submodules"] = dataclasses.replace(arguments["submodules"], out_norm=norm)
