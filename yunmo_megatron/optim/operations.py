"""The operations that Muon is made of, on kernels where those apply and in plain PyTorch elsewhere."""

import functools

import torch
from torch import Tensor

from yunmo_megatron import hopper
from yunmo_megatron.optim.chain import Product, X

_KERNEL_MIN_SIZE = 512
"""Below this the triangle is too few tiles to save anything."""


def working_dtype(tensor: Tensor) -> torch.dtype:
    """fp16 on a GPU: everything is bounded once normalized, and it has three more bits than bf16."""
    if tensor.dtype == torch.float64:
        return torch.float64
    return torch.float16 if tensor.is_cuda else torch.float32


def norm_dtype(tensor: Tensor) -> torch.dtype:
    return torch.promote_types(tensor.dtype, torch.float32)


def frobenius_norm(tensor: Tensor, dim: tuple[int, ...] | None = None) -> Tensor:
    """PyTorch's CPU kernel keeps one running sum, which in fp32 is off by 1e-4 at a million entries."""
    wide = norm_dtype(tensor)
    return torch.linalg.vector_norm(tensor, dim=dim, dtype=wide if tensor.is_cuda else torch.float64).to(wide)


def reciprocal(norm: Tensor) -> Tensor:
    """Finite for a zero matrix, which then stays zero."""
    return norm.clamp_min(1e-30).reciprocal()


@functools.cache
def has_copy_engine(device: torch.device) -> bool:
    """Whether the device has TMA, as NVIDIA's GPUs do from Hopper on.

    Without it, the symmetric kernel's tile loads compile to loads of one number each, so the library's product is used.
    """
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (9, 0)


def symmetric_product(
    left: Tensor,
    right: Tensor,
    addend: Tensor | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 0.0,
    diagonal: float = 0.0,
    out: Tensor | None = None,
) -> Tensor:
    """`alpha * left @ right.mT + beta * addend + diagonal * I`, for batches where that is symmetric.

    The result is symmetric to the bit. The Gram form amplifies any difference between the two triangles.
    """
    size, depth = left.shape[1:]
    fits = left.element_size() == 2 and size >= _KERNEL_MIN_SIZE and size % 8 == depth % 8 == 0
    if fits and has_copy_engine(left.device):
        from yunmo_megatron.optim import kernels

        return kernels.symmetric_product(left, right, addend, alpha, beta, diagonal, out)
    rough = left @ right.mT if addend is None else torch.baddbmm(addend, left, right.mT, alpha=alpha, beta=beta)
    if addend is None and alpha != 1:
        rough *= alpha
    out = torch.add(rough, rough.mT, out=out).mul_(0.5)
    if diagonal:
        out.diagonal(dim1=1, dim2=2).add_(diagonal)
    return out


def run_chain(x: Tensor, slots: Tensor, products: tuple[Product, ...]) -> None:
    """Run `products` in order, for each of the contiguous matrices `x`, `[batch, n, m]`, in `[slots, batch, n, n]`."""
    fits = x.dtype == torch.float16 and x.shape[1] % 8 == x.shape[2] % 8 == 0
    if fits and hopper.obstacle(x.device, torch.bfloat16) is None:
        from yunmo_megatron.hopper.symmetric import symmetric_chain

        symmetric_chain(x, slots, products)
        return
    for out, left, right, alpha, beta, diagonal in products:
        first, second = (x if slot == X else slots[slot] for slot in (left, right))
        symmetric_product(
            first, second, first if beta else None, alpha=alpha, beta=beta, diagonal=diagonal, out=slots[out]
        )


def scale_and_add(out: Tensor, source: Tensor, factor: Tensor | float, keep: float = 0.0) -> None:
    """`out = keep * out + factor * source`, for 3-D tensors. `factor` may have one entry a matrix."""
    if out.numel() == 0:
        return
    if out.is_cuda and torch.float64 not in (out.dtype, source.dtype):
        from yunmo_megatron.optim import kernels

        kernels.scale_and_add(out, source, factor, keep)
        return
    scaled = source.to(norm_dtype(source)) * (factor.view(-1, 1, 1) if isinstance(factor, Tensor) else factor)
    out.copy_(scaled.add_(out, alpha=keep) if keep else scaled)


def normalized(matrices: Tensor) -> Tensor:
    """`matrices`, `[batch, n, m]`, each over its Frobenius norm: contiguous, and in the working dtype."""
    if (dtype := working_dtype(matrices)) == torch.float16:
        from yunmo_megatron.optim import kernels

        return kernels.normalized(matrices, dtype)
    out = matrices.new_empty(matrices.shape, dtype=dtype)
    scale_and_add(out, matrices, reciprocal(frobenius_norm(matrices, (1, 2))))
    return out
