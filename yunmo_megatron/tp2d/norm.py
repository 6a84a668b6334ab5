"""Norms over channels that are split among ranks. Their sums are all-reduced in fp32."""

import torch
import torch.distributed as dist
from torch import Tensor
from torch.autograd.function import FunctionCtx, once_differentiable


def rms_norm(x: Tensor, weight: Tensor, eps: float, group: dist.ProcessGroup) -> Tensor:
    """RMSNorm, in the dtype of `x`.

    Args:
        x: `[..., c / ranks]`: this rank's channels.
        weight: `[c / ranks]`. Its gradient is that of this rank's tokens.
        eps: Added to the mean square.
        group: The ranks that hold the other channels of these tokens.
    """
    return _Norm.apply(x, weight, None, eps, group)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, group: dist.ProcessGroup) -> Tensor:
    """LayerNorm, with the arguments of `rms_norm` and a `bias` shaped like the weight."""
    return _Norm.apply(x, weight, bias, eps, group)


def _mean(sums: Tensor, channels: int, group: dist.ProcessGroup) -> Tensor:
    """From the sums over each rank's `channels` to the mean over all."""
    if group.size() > 1:
        dist.all_reduce(sums, group=group)
    return sums / (channels * group.size())


class _NormContext(FunctionCtx):
    saved_tensors: tuple[Tensor, Tensor, Tensor | None, Tensor]
    group: dist.ProcessGroup


class _Norm(torch.autograd.Function):
    """With a bias it also subtracts the mean. It keeps only its input and the statistics."""

    @staticmethod
    def forward(
        ctx: _NormContext, x: Tensor, weight: Tensor, bias: Tensor | None, eps: float, group: dist.ProcessGroup
    ) -> Tensor:
        wide, channels = torch.promote_types(x.dtype, torch.float32), x.shape[-1]
        mean = None if bias is None else _mean(x.sum(-1, keepdim=True, dtype=wide), channels, group)
        centred = x if mean is None else x - mean
        squares = torch.linalg.vector_norm(centred, dim=-1, keepdim=True, dtype=wide).square()
        scale = (_mean(squares, channels, group) + eps).rsqrt()
        ctx.group = group
        ctx.save_for_backward(x, weight, mean, scale)  # type: ignore[arg-type]  # PyTorch accepts None here
        normed, out = centred * scale, x.new_empty(x.shape)
        return torch.mul(normed, weight, out=out) if bias is None else torch.addcmul(bias, normed, weight, out=out)

    @staticmethod
    @once_differentiable
    def backward(ctx: _NormContext, dout: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, mean, scale = ctx.saved_tensors
        normed, wide_weight = (x if mean is None else x - mean) * scale, weight.to(scale.dtype)
        product, dnormed = dout * normed, dout * wide_weight
        sums = [product @ wide_weight] + ([] if mean is None else [dnormed.sum(-1)])
        means = _mean(torch.stack(sums), x.shape[-1], ctx.group).unsqueeze(-1)
        dnormed.addcmul_(normed, means[0], value=-1)
        dweight, dbias = product.flatten(0, -2).sum(0), None
        if mean is not None:
            dnormed.sub_(means[1])
            dbias = dout.flatten(0, -2).sum(0, dtype=scale.dtype)
        return torch.mul(dnormed, scale, out=x.new_empty(x.shape)), dweight, dbias, None, None
