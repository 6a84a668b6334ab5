"""Norms whose weight is the scale's offset from one, as Transformer Engine stores it under `--apply-layernorm-1p`."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn


class ZeroCentredRMSNorm(nn.RMSNorm):
    def forward(self, x: Tensor) -> Tensor:
        normed = F.rms_norm(x, self.normalized_shape, None, self.eps)
        return torch.addcmul(normed, normed, self.weight)  # in 16 bits, 1 + weight would round the weight away


class ZeroCentredLayerNorm(nn.LayerNorm):
    def forward(self, x: Tensor) -> Tensor:
        normed = F.layer_norm(x, self.normalized_shape, None, None, self.eps)
        return torch.addcmul(normed + self.bias, normed, self.weight)


def centre_on_zero(norm: nn.RMSNorm | nn.LayerNorm) -> None:
    """Turn a norm that has just been built into its zero-centred form."""
    norm.__class__ = ZeroCentredRMSNorm if isinstance(norm, nn.RMSNorm) else ZeroCentredLayerNorm
    nn.init.zeros_(norm.weight)
