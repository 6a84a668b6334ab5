"""RMSNorm at the start of a residual branch, on Liger's kernels."""

import functools

import torch
import triton
from liger_kernel.ops.fused_add_rms_norm import _fused_add_rms_norm_backward_kernel
from liger_kernel.ops.rms_norm import _str_to_casting_mode, rms_norm_forward
from liger_kernel.ops.utils import calculate_settings, torch_to_triton_dtype
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable

from yunmo_megatron.fused.residual_norm import ResidualNorm

_PROGRAMS = 1024
"""The most programs in the backward kernel. Liger launches one per multiprocessor, too few to saturate the memory."""
_block_and_warps = functools.cache(calculate_settings)


class BranchRMSNorm(ResidualNorm):
    """An `nn.RMSNorm` that also returns its input, for use as the residual.

    The input then gets both of its gradients, the norm's and the residual's, from one kernel.
    """

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        """`(norm(x), x)`, for `x` of shape `[..., hidden]`."""
        return _BranchRMSNorm.apply(x.contiguous(), self.scale(), self.eps)


class _NormContext(FunctionCtx):
    saved_tensors: tuple[Tensor, Tensor, Tensor]


class _BranchRMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: _NormContext, x: Tensor, weight: Tensor, eps: float) -> tuple[Tensor, Tensor]:
        # "gemma" is Liger's name for computing in fp32 throughout, as PyTorch does.
        out, _, rstd, *_ = rms_norm_forward(x, weight, eps, 0.0, "gemma", True)
        ctx.save_for_backward(x, weight, rstd)
        return out, x.view_as(x)

    @staticmethod
    @once_differentiable
    def backward(ctx: _NormContext, dout: Tensor, dresidual: Tensor) -> tuple[Tensor, Tensor, None]:
        return *norm_gradients(dout, dresidual, *ctx.saved_tensors), None


def norm_gradients(dout: Tensor, dresidual: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of `x`, with `dresidual` added, and of `weight`. `rstd` is one over each row's root mean square."""
    rows, width, dx = len(rstd), len(weight), torch.empty_like(x)
    block, warps = _block_and_warps(width)
    rows_per_program = triton.next_power_of_2(triton.cdiv(rows, _PROGRAMS))
    dweights = rstd.new_empty(triton.cdiv(rows, rows_per_program), width)
    _fused_add_rms_norm_backward_kernel[(len(dweights),)](
        *(dout.contiguous(), width, dresidual.contiguous(), width, dx, width),
        *(x, width, torch_to_triton_dtype[x.dtype], weight, 1, rstd, 1, dweights, width),
        *(rows, width, 0.0, rows_per_program, _str_to_casting_mode["gemma"]),
        BLOCK_SIZE=block,
        has_dS_out=True,
        num_warps=warps,
    )
    return dx, dweights.sum(0).to(weight.dtype)
