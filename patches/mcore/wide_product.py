"""A linear layer's product, given in another type than its operands have."""

import torch
from torch import Tensor


def wide_linear(x: Tensor, weight: Tensor, bias: Tensor | None, dtype: torch.dtype | None) -> Tensor:
    """`[..., in]` by `[out, in]`, summed in fp32 and not rounded to the operands' type. It records no gradient."""
    rows = x.flatten(0, -2)
    if x.is_cuda and x.element_size() == 2:
        product = torch.mm(rows, weight.T, out_dtype=torch.float32)
    else:
        product = rows.float() @ weight.float().T
    if bias is not None:
        product += bias
    # The loss works on the logits in place, which autograd forbids on a custom function's view.
    return product.to(dtype).unflatten(0, x.shape[:-1]).detach()
