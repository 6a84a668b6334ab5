"""One call of an attention kernel: what it computes, and what every kernel offers."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from yunmo_megatron.sequence import Documents


@dataclass(frozen=True, kw_only=True)
class Block:
    scale: float
    causal: bool
    """Queries and keys are the same tokens, and none sees a later one."""
    documents: Documents | None = None
    """Nor a token of another document. Needs `causal`, and a batch of one."""
    dropout: float = 0.0
    recurring: bool = True
    """The same shapes will come again, so planning for them pays."""
    own_kernels: bool = False
    """Ours may stand in for cuDNN's."""


class Attended(NamedTuple):
    out: Tensor
    """`[s, b, h, dv]`"""
    lse: Tensor
    """`[b, h, s]`: the log-sum-exp of each row of scaled logits."""
    rng: Any
    """Whatever the kernel needs to draw the same dropout again."""


Gradients = tuple[Tensor, Tensor, Tensor]


class Kernel(Protocol):
    """Keys and values may have fewer heads than queries, and values another width."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended: ...

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        """`saved.out` and `saved.lse` may cover more keys than `k`; the result is then this block's share."""
