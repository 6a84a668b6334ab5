"""A recipe's `model` section: geometry for which Megatron has no flag."""

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelGeometry:
    """Settings of the KDA and MLA layers that change what the model computes."""

    kda_two_stage_gates: bool = False
    """Project KDA's decay and output gates through a bottleneck of one head's width, as Kimi-Linear does."""
    mla_rotary: bool = True
    """Apply rotary embeddings in MLA. If false, the shared key and the matching part of each query are unrotated."""
    mla_latent_norm_eps: float | None = None
    """If set, MLA's compressed query and key-value vectors pass through an RMSNorm with this epsilon."""

    def __post_init__(self) -> None:
        for name in ("kda_two_stage_gates", "mla_rotary"):
            if type(getattr(self, name)) is not bool:
                raise TypeError(f"{name} must be true or false, got {getattr(self, name)!r}")
        eps = self.mla_latent_norm_eps
        if eps is not None and (type(eps) is not float or not 0 < eps < math.inf):
            raise ValueError(f"mla_latent_norm_eps must be a positive number such as 1e-6, got {eps!r}")

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, as a recipe or a manifest stores them."""
        return asdict(self)
