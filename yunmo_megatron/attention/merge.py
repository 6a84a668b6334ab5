"""Attention over keys that come a block at a time."""

from torch import Tensor

from yunmo_megatron.attention.block import Attended, Block, Kernel, merge_into, nothing_attended
from yunmo_megatron.attention.fused import kernel_for
from yunmo_megatron.attention.max_logits import MaxLogits


class Merged:
    """The output of the queries `q` over all blocks so far, merged in fp32 by their log-sum-exp.

    Args:
        q: `[s, b, h, d]`.
        v: Any values, for their head dimension.
    """

    def __init__(self, q: Tensor, v: Tensor) -> None:
        self._q, (self._out, self._lse) = q, nothing_attended(q, v)
        self._calls: list[tuple[Kernel, object]] = []

    def add(self, rows: slice, k: Tensor, v: Tensor, block: Block, max_logits: MaxLogits | None) -> None:
        """Let the queries `rows` attend to these keys and values too."""
        q = self._q[rows]
        kernel = kernel_for(q, k, v, block)
        part = kernel.forward(q, k, v, block)
        if max_logits is not None:
            max_logits.observe(q, k, part.lse, block)
        merge_into(self._out[rows], self._lse[..., rows], part)
        self._calls.append((kernel, part.rng))

    def result(self) -> Attended:
        """Its `rng` lists each block's kernel, with the random state of its dropout."""
        return Attended(self._out.to(self._q.dtype), self._lse, self._calls)
