"""The Newton-Schulz iteration, which drives a matrix's singular values towards one.

A step is X <- P X, with P = aI + bR + cR^2 and R = X X^T. For a wide X it is cheaper to stay among the small
square matrices (the Gram form, from Dao-AILab): Q <- QP and R <- PRP, with X <- QX once at the end. Rounding
gives R small negative eigenvalues, which that form amplifies; so it starts afresh from X every few steps, and
adds the aI terms outside the products.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import torch
import torch.distributed as dist
from torch import Tensor

from yunmo_megatron.hopper.launching import on_device
from yunmo_megatron.optim import chain
from yunmo_megatron.optim.coefficients import Quintic, schedule
from yunmo_megatron.optim.operations import normalized, run_chain

_GRAM_FROM_ASPECT = 1.25


def newton_schulz(matrix: Tensor, steps: int = 5, *, coefficients: str = "keller") -> Tensor:
    """Approximately `U V^T`, for `matrix = U S V^T` or for each of a batch `[..., rows, columns]`.

    The result has the input's shape and dtype. A GPU iterates in fp16 after normalizing in fp32; a CPU iterates
    in fp32. An fp64 input stays in fp64 on both.

    Args:
        coefficients: "keller" (3.4445, -4.7750, 2.0315) or "polar_express".
    """
    quintics = schedule(coefficients, steps)
    if matrix.dim() < 2 or not matrix.is_floating_point():
        raise ValueError(f"newton_schulz takes real matrices, got {matrix.dtype} of shape {tuple(matrix.shape)}")
    matrix = matrix.detach() if matrix.requires_grad else matrix
    if matrix.numel() == 0:
        return matrix.clone()
    (rows, columns), device = matrix.shape[-2:], matrix.device
    batch, tall = matrix if matrix.dim() == 3 else matrix.reshape(-1, rows, columns), rows > columns
    with on_device(device), _without_autocast(device.type):
        multiplier, x = _all_but_the_last_product(normalized(batch.mT if tall else batch), quintics, None)
        left, right = (x.mT, multiplier) if tall else (multiplier, x)
        widens = x.is_cuda and matrix.dtype == torch.float32  # the product then writes the result itself
        out = torch.bmm(left, right, out_dtype=matrix.dtype) if widens else torch.bmm(left, right).to(matrix.dtype)
    return out.view(matrix.shape)


def iterate(x: Tensor, quintics: Sequence[Quintic], group: dist.ProcessGroup | None = None) -> Tensor:
    """Iterate on contiguous, normalized, wide matrices `[batch, n, m]`.

    With `group`, each rank holds some of the columns; one all-reduce of the Gram matrix serves each round.
    """
    with _without_autocast(x.device.type):
        return torch.bmm(*_all_but_the_last_product(x, quintics, group))


def _without_autocast(device: str) -> AbstractContextManager[object]:
    """Asks first, since for small matrices the GPU would wait while autocast's context is entered."""
    return torch.autocast(device, enabled=False) if torch.is_autocast_enabled(device) else nullcontext()


def _all_but_the_last_product(
    x: Tensor, quintics: Sequence[Quintic], group: dist.ProcessGroup | None
) -> tuple[Tensor, Tensor]:
    multiplier, (batch, size, length) = None, x.shape
    for quintics_of_round in rounds(quintics, group is not None or uses_gram_form(size, length)):
        x = x if multiplier is None else multiplier @ x
        products = chain.multiplier(tuple(quintics_of_round))
        slots = x.new_empty(max(product.out for product in products) + 1, batch, size, size)
        if group is None:
            run_chain(x, slots, (chain.GRAM, *products))
        else:
            run_chain(x, slots, (chain.GRAM,))
            dist.all_reduce(slots[chain.GRAM.out], group=group)
            run_chain(x, slots, products)
        multiplier = slots[products[-1].out]
    assert multiplier is not None
    return multiplier, x


def uses_gram_form(short: int, long: int) -> bool:
    return long >= _GRAM_FROM_ASPECT * short


def rounds[T](steps: Sequence[T], gram_form: bool) -> list[Sequence[T]]:
    """The steps between fresh starts from X: two, then three at a time; or one at a time in the plain form."""
    if not gram_form:
        return [[step] for step in steps]
    return [steps[:2], *(steps[start : start + 3] for start in range(2, len(steps), 3))]
