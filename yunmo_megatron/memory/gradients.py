"""Summing a weight's gradient over pieces of a sequence, in fp32.

It follows a convention that Megatron and Transformer Engine share. A weight may carry `main_grad`, a buffer
that gradients are added to. If it also carries `grad_added_to_main_grad`, a hook waits for autograd to deliver
something, and adds that to the buffer unless the flag is set.
"""

from typing import Any

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`. On a GPU the matrix product itself adds 16-bit operands into fp32."""
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


class WeightGradient:
    """One weight's gradient within one backward pass."""

    def __init__(self, weight: Tensor) -> None:
        self.weight: Any = weight
        self.dtype = torch.promote_types(weight.dtype, torch.float32)
        self._total: Tensor | None = None

    @property
    def total(self) -> Tensor:
        """The buffer to add to: the weight's own `main_grad` where that is wide enough."""
        if self._total is None:
            main_grad = getattr(self.weight, "main_grad", None)
            wide_enough = main_grad is not None and main_grad.dtype == self.dtype
            self._total = main_grad if wide_enough else torch.zeros_like(self.weight, dtype=self.dtype)
        assert self._total is not None
        return self._total

    def stand_in(self) -> Tensor:
        """A leaf with the weight's values, into whose `main_grad` a fused linear layer may add."""
        leaf: Any = self.weight.detach().requires_grad_()
        leaf.main_grad = self.total
        return leaf

    def finish(self, *, exclusive: bool = False) -> Tensor | None:
        """What to give autograd for the weight.

        `exclusive` promises that every use of this weight adds to `main_grad` itself. The hook then has nothing
        to add. Without that promise the flag must stay unset, or the other uses' gradients would be dropped.
        """
        weight, total, self._total = self.weight, self._total, None
        main_grad = getattr(weight, "main_grad", None)
        if main_grad is None:
            return None if total is None else total.to(weight.dtype)
        if total is not None and total is not main_grad:
            main_grad.add_(total)
        if not hasattr(weight, "grad_added_to_main_grad"):
            return None
        if not exclusive or getattr(weight, "zero_out_wgrad", False):
            return torch.zeros_like(weight)
        weight.grad_added_to_main_grad = True
        return torch.empty_like(weight)
