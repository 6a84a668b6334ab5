"""Accumulating a weight's gradient in fp32, over the pieces of a sequence.

It follows the convention that Megatron and Transformer Engine share for fused gradient accumulation. A weight may
have `main_grad`, the buffer that its gradients are added to. If it also has the flag `grad_added_to_main_grad`, a
hook of Megatron's DDP waits for autograd to deliver a gradient, and adds that to the buffer unless the flag is set.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """`total += left @ right`, for `total` `[m, n]`, `left` `[m, k]` and `right` `[k, n]`.

    `total` may be fp32 while the operands are 16-bit. On a GPU that takes one kernel and no temporary tensor.
    """
    if total.dtype == left.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(left.to(total.dtype), right.to(total.dtype))


def has_fp32_main_grad(weight: Tensor) -> bool:
    return weight.requires_grad and hasattr(weight, "main_grad") and weight.main_grad.dtype == torch.float32


def stay_out_of_graph(weights: Iterable[Tensor], x: Tensor, *, notify: bool) -> bool:
    """Whether an operation on `x` may add to its weights' `main_grad` without autograd knowing of them.

    Its backward pass then runs only for the sake of `x`. `notify`: a hook has to hear of each weight's gradient.
    """
    return not notify and x.requires_grad and all(map(has_fp32_main_grad, weights))


class WeightGradient:
    """The accumulator of one weight's gradient within one backward pass: add to `total`, then call `finish`.

    Args:
        weight: The parameter, with or without a `main_grad`. If it is frozen, its `main_grad` is left alone: one that
            was frozen after the optimizer was built still has that buffer, and would go on training.
    """

    def __init__(self, weight: Tensor) -> None:
        self.weight: Any = weight
        self.dtype = torch.promote_types(weight.dtype, torch.float32)
        self._total: Tensor | None = None

    @property
    def total(self) -> Tensor:
        """The buffer to add to: shaped like the weight, in at least fp32. It is `main_grad` if that has this dtype."""
        if self._total is None:
            main_grad = getattr(self.weight, "main_grad", None) if self.weight.requires_grad else None
            same_dtype = main_grad is not None and main_grad.dtype == self.dtype
            self._total = main_grad if same_dtype else torch.zeros_like(self.weight, dtype=self.dtype)
        assert self._total is not None
        return self._total

    def stand_in(self) -> Tensor:
        """A detached alias of the weight, for a recomputation. Its `main_grad` is `total`, for fused layers to use."""
        leaf: Any = self.weight.detach().requires_grad_()
        leaf.main_grad = self.total
        return leaf

    def finish(self, *, exclusive: bool = False) -> Tensor | None:
        """End the accumulation, and return what the caller's `backward` should return for the weight.

        That is the sum, if the weight has no `main_grad`. Otherwise the sum is in `main_grad`, and the result is a
        placeholder that triggers Megatron's hook, or None if there is no hook. A frozen weight gets None.

        Args:
            exclusive: A promise that every use of this weight adds its gradient to `main_grad` itself. It sets
                `grad_added_to_main_grad`, which saves the hook an addition. If another use relies on the hook, that
                use's gradient is lost.
        """
        weight, total, self._total = self.weight, self._total, None
        if not weight.requires_grad:
            return None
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
