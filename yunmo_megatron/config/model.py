"""A recipe's `model` section: geometry for which Megatron has no flag."""

import math
from dataclasses import asdict, dataclass
from typing import Any


@dataclass(frozen=True, kw_only=True)
class ModelGeometry:
    """Settings of the layers that change what the model computes."""

    kda_two_stage_gates: bool = False
    """Project KDA's decay and output gates through a bottleneck of one head's width, as Kimi-Linear does."""
    gdn_plain_output_norm: bool = False
    """Exempt Gated DeltaNet's output norm from `--apply-layernorm-1p`, as Qwen3-Next does."""
    yarn_partial_rotary: bool = False
    """Let `--rotary-percent` apply under YaRN too. Megatron's YaRN ignores that flag, and rotates the whole head."""
    mla_rotary: bool = True
    """Apply rotary embeddings in MLA. If false, the shared key and the matching part of each query are unrotated."""
    mla_latent_norm_eps: float | None = None
    """If set, MLA's compressed query and key-value vectors pass through an RMSNorm with this epsilon."""
    mla_yarn_beta_fast: float | None = None
    """Under YaRN, MLA's channels that turn more often than this in the original length are not scaled. None is 32."""
    mla_yarn_beta_slow: float | None = None
    """Those that turn less often than this are scaled in full. None is 1."""
    moe_renormalize: bool | None = None
    """Whether a sigmoid router divides the chosen scores by their sum. With None it does if there are several."""
    moe_group_top_scores: int | None = None
    """A group of experts is ranked by the sum of this many of its best scores. None is the experts taken from each."""

    def __post_init__(self) -> None:
        for name in ("kda_two_stage_gates", "gdn_plain_output_norm", "yarn_partial_rotary", "mla_rotary"):
            if type(getattr(self, name)) is not bool:
                raise TypeError(f"{name} must be true or false, got {getattr(self, name)!r}")
        eps = self.mla_latent_norm_eps
        if eps is not None and (type(eps) is not float or not 0 < eps < math.inf):
            raise ValueError(f"mla_latent_norm_eps must be a positive number such as 1e-6, got {eps!r}")
        for name in ("mla_yarn_beta_fast", "mla_yarn_beta_slow"):
            if (beta := getattr(self, name)) is not None and (
                type(beta) not in (int, float) or not 0 < beta < math.inf
            ):
                raise ValueError(f"{name} must be a positive number, got {beta!r}")
        if self.moe_renormalize is not None and type(self.moe_renormalize) is not bool:
            raise TypeError(f"moe_renormalize must be true or false, got {self.moe_renormalize!r}")
        if (scores := self.moe_group_top_scores) is not None and (type(scores) is not int or scores < 1):
            raise ValueError(f"moe_group_top_scores must be a positive whole number, got {scores!r}")

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, as a recipe or a manifest stores them."""
        return asdict(self)
