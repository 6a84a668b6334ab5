"""What the kernels have in common: tiles in shared memory, and the barriers that hand them over."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

LOG2_E = gl.constexpr(1.4426950408889634)
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
FACTOR = gl.constexpr(gl.DotOperandLayout(0, SQUARE.value, 2))
"""How four warps hold a product of 64 x 64, and the left factor of one."""


def packed(tensor: Tensor) -> Tensor:
    """Contiguous, and starting on the 16-byte boundary that the copy engine needs."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def tiles_of(tensor: Tensor, shape: Sequence[int]) -> TensorDescriptor:
    """For the copy engine, which reads zeros beyond the tensor's edges."""
    swizzle = 128 if len(shape) > 1 else 0
    layout = gl.NVMMASharedLayout(swizzle, 8 * tensor.element_size(), rank=len(shape))
    return TensorDescriptor.from_tensor(tensor, list(shape), layout)


@gluon.jit
def buffers(source: gl.base_value, COUNT: gl.constexpr) -> Any:
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> Any:
    made = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(made.index(index), ARRIVALS)
    return made


@gluon.jit
def await_use(ring: gl.base_value, use: gl.tensor) -> None:
    """The barriers of `ring` take uses 0, 1, 2 and so on in turn. Wait until this one is complete."""
    mbarrier.wait(ring.index(use % ring.shape[0]), use // ring.shape[0] & 1)


@gluon.jit
def await_room(ring: gl.base_value, use: gl.tensor) -> None:
    """Wait for the use before this one of the same barrier, if there was one."""
    mbarrier.wait(ring.index(use % ring.shape[0]), (use // ring.shape[0] & 1) ^ 1)
