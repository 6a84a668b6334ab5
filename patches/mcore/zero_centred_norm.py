"""Norms whose weight is the scale's offset from one, as Transformer Engine stores it under `--apply-layernorm-1p`."""

import copy

import torch
import torch.nn.functional as F
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.spec_utils import ModuleSpec, build_module
from torch import Tensor, nn


class ZeroCentredRMSNorm(nn.RMSNorm):
    zero_centered_gamma = True

    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, self.normalized_shape, None, self.eps)
        return torch.addcmul(normed, normed, self.weight)  # in 16 bits, 1 + weight would round the weight away


class ZeroCentredLayerNorm(nn.LayerNorm):
    zero_centered_gamma = True

    def forward(self, x: Tensor) -> Tensor:
        normed = F.layer_norm(x, self.normalized_shape, None, None, self.eps)
        return torch.addcmul(normed + self.bias, normed, self.weight)


def is_zero_centred(norm: nn.Module) -> bool:
    """For one of ours, PyTorch's or Transformer Engine's."""
    return getattr(norm, "zero_centered_gamma", False)


class WithPlainScale:
    """In a layer's spec: builds the norm of `spec` with its scale as its weight, whatever the config says."""

    def __new__(cls, spec: ModuleSpec | type, config: TransformerConfig, **arguments: object) -> nn.Module:  # type: ignore[misc]
        plain = copy.copy(config)
        plain.layernorm_zero_centered_gamma = False
        return build_module(spec, config=plain, **arguments)


def centre_on_zero(norm: nn.RMSNorm | nn.LayerNorm) -> None:
    """Turn a norm that has just been built into its zero-centred form."""
    norm.__class__ = ZeroCentredRMSNorm if isinstance(norm, nn.RMSNorm) else ZeroCentredLayerNorm
    nn.init.zeros_(norm.weight)
