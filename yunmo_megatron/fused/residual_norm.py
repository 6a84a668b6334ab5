"""What the RMSNorms that also return their input have in common, in bf16 and in FP8."""

from typing import Self

from torch import Tensor, nn


class ResidualNorm(nn.RMSNorm):
    """An `nn.RMSNorm` whose `forward` also returns its input, for use as the residual."""

    returns_residual = True
    zero_centered_gamma = False
    """Whether the weight is the scale's offset from one. The name is Transformer Engine's."""

    @classmethod
    def sharing(cls, norm: nn.RMSNorm) -> Self:
        """One with the epsilon of `norm`, the very same weight parameter, and the same meaning of that weight."""
        shared = cls(norm.weight.shape, norm.eps, device="meta")
        shared.weight, shared.zero_centered_gamma = norm.weight, getattr(norm, "zero_centered_gamma", False)
        return shared

    def scale(self) -> Tensor:
        """In 16 bits, 1 + weight would round the weight away."""
        return 1 + self.weight.float() if self.zero_centered_gamma else self.weight
