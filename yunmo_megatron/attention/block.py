"""The interface that all attention kernels share."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from yunmo_megatron.sequence import Documents

PADDING_LSE = 1e9
"""The log-sum-exp for tokens that pad a call. It makes their attention weights zero, so they add no gradient."""


@dataclass(frozen=True, kw_only=True)
class Block:
    """The settings of one kernel call, which computes the whole attention matrix or one block of it."""

    scale: float
    """The factor on `q @ k.T` before the softmax."""
    causal: bool
    """Whether the mask is causal. Queries and keys must then be the same tokens."""
    documents: Documents | None = None
    """If given, a token attends only within its document. Needs `causal`, and a batch of one."""
    window: int | None = None
    """If given, a query sees only so many tokens, itself included. Needs `causal`."""
    mirrored: bool = False
    """With `causal`: query i sees the keys from i on, in place of those up to i. The far edge of a window is so."""
    dropout: float = 0.0
    """The probability of dropping an attention weight."""
    recurring: bool = True
    """Whether calls with these shapes will repeat, so that cuDNN's planning for them is worth its time."""
    own_kernels: bool = False
    """Whether this project's Hopper kernels may replace cuDNN's."""

    def window_within(self, tokens: int) -> int | None:
        """`window`, if it hides anything in a call with so many tokens."""
        longest = max(self.documents.lengths) if self.documents else tokens
        return self.window if self.window and self.window < longest else None


class Attended(NamedTuple):
    """The results of a kernel's forward pass, all of which its backward pass needs."""

    out: Tensor
    """`[s, b, h, dv]`: the attention output."""
    lse: Tensor
    """`[b, h, s]`: the log-sum-exp of each row of scaled logits."""
    rng: Any
    """The random state from which the same kernel redraws its dropout mask. Each kernel has its own format."""

    def of_block(self, rows: slice, rng: Any) -> "Attended":
        """What the backward pass of one block needs: the merged results of its queries, and its own random state."""
        return Attended(self.out[rows], self.lse[..., rows], rng)


def nothing_attended(q: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
    """The output and the log-sum-exp of `q` over no keys, in at least fp32, for `merge_into`."""
    dtype = torch.promote_types(q.dtype, torch.float32)
    out = q.new_zeros((*q.shape[:3], v.shape[-1]), dtype=dtype)
    return out, q.new_full((q.shape[1], q.shape[2], len(q)), -torch.inf, dtype=dtype)


def merge_into(out: Tensor, lse: Tensor, part: Attended) -> None:
    """Make `out` and `lse`, in place, the results over their keys and those of `part` together."""
    out.lerp_(part.out.to(out.dtype), torch.sigmoid(part.lse - lse).permute(2, 0, 1)[..., None].to(out.dtype))
    lse.copy_(torch.logaddexp(lse, part.lse))


Gradients = tuple[Tensor, Tensor, Tensor]
"""The gradients of the queries, keys and values, each shaped like its input."""


def add_gradients(totals: Sequence[Tensor], parts: Gradients) -> None:
    """Add one block's gradients, in place, to the matching slices of the whole's."""
    for total, part in zip(totals, parts, strict=True):
        total += part


class Kernel(Protocol):
    """An attention implementation. The modules `cudnn`, `flash`, `narrow`, `packed` and `reference` are each one."""

    def forward(self, q: Tensor, k: Tensor, v: Tensor, block: Block) -> Attended:
        """Attend from `q`, `[s, b, h, d]`, to `k`, `[s_kv, b, h_kv, d]`, and `v`, `[s_kv, b, h_kv, dv]`."""

    def backward(self, dout: Tensor, q: Tensor, k: Tensor, v: Tensor, block: Block, saved: Attended) -> Gradients:
        """The inputs' gradients, from the output's gradient `dout`, `[s, b, h, dv]`, and the forward pass's results.

        `saved.out` and `saved.lse` may come from a softmax over more keys than `k`, as in ring attention. The result
        is then this block's contribution to the gradients.
        """
