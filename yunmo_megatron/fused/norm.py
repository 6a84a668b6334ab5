"""RMSNorm at the start of a residual branch, on Liger's kernels."""

from typing import Any

import torch
import triton
from liger_kernel.ops.fused_add_rms_norm import _fused_add_rms_norm_backward_kernel
from liger_kernel.ops.rms_norm import rms_norm_forward
from liger_kernel.ops.utils import torch_to_triton_dtype
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

_PROGRAMS = 1024
"""Liger's own launch gives each multiprocessor one row at a time, too little to keep the memory busy."""


class BranchRMSNorm(nn.RMSNorm):
    """Gives `(norm(x), x)`. Taking the residual from here lets one kernel add up both gradients of `x`."""

    returns_residual = True

    @classmethod
    def sharing(cls, norm: nn.RMSNorm) -> "BranchRMSNorm":
        own = cls(norm.weight.shape, norm.eps, device="meta")
        own.weight = norm.weight
        return own

    def forward(self, x: Tensor) -> Any:
        return _BranchRMSNorm.apply(x.contiguous(), self.weight, self.eps)


class _BranchRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        # "gemma" is Liger's name for computing in fp32 throughout, as PyTorch does.
        out, _, rstd, *ctx.launch = rms_norm_forward(x, weight, eps, 0.0, "gemma", True)
        ctx.save_for_backward(x, weight, rstd)
        return out, x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, dout: Tensor, dresidual: Tensor) -> tuple[Tensor, Tensor, None]:
        (x, weight, rstd), (block, warps, casting) = ctx.saved_tensors, ctx.launch
        rows, width, dx = len(rstd), len(weight), torch.empty_like(x)
        each = triton.next_power_of_2(triton.cdiv(rows, _PROGRAMS))
        dweights = rstd.new_empty(triton.cdiv(rows, each), width)
        _fused_add_rms_norm_backward_kernel[(len(dweights),)](
            *(dout.contiguous(), width, dresidual.contiguous(), width, dx, width),
            *(x, width, torch_to_triton_dtype[x.dtype], weight, 1, rstd, 1, dweights, width),
            *(rows, width, 0.0, each, casting),
            BLOCK_SIZE=block,
            has_dS_out=True,
            num_warps=warps,
        )
        return dx, dweights.sum(0).to(weight.dtype), None
