"""What the kernels have in common: tiles in shared memory, and the barriers that pass them between warps.

The copy engine (TMA) fills a ring of buffers ahead of the warps that read them. Use `i` of a ring of `n` takes buffer
and barrier `i % n`. An `mbarrier.arrive` is made by one thread for its whole partition, so `sync_warps` goes before it.
"""

import functools
from collections.abc import Sequence

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

LOG2_E = gl.constexpr(1.4426950408889634)
SQUARE = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
"""The layout in which four warps hold the `[64, 64]` result of a matrix product."""
FACTOR = gl.constexpr(gl.DotOperandLayout(0, SQUARE.value, 2))
"""The layout in which they hold that product's left operand."""


def packed(tensor: Tensor) -> Tensor:
    """The tensor, or a copy, that is contiguous and starts on the 16-byte boundary that the copy engine needs."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % 16 else tensor


def tiles_of(tensor: Tensor, shape: Sequence[int]) -> TensorDescriptor:
    """A descriptor by which the copy engine moves tiles of this shape. It reads zeros beyond the tensor's edges."""
    return TensorDescriptor.from_tensor(tensor, list(shape), _layout(tensor.element_size(), len(shape)))


@functools.cache
def _layout(size: int, rank: int) -> gl.NVMMASharedLayout:
    return gl.NVMMASharedLayout(128 if rank > 1 else 0, 8 * size, rank=rank)


@gluon.jit
def buffers(source: tma.tensor_descriptor, COUNT: gl.constexpr) -> gl.shared_memory_descriptor:
    """Shared memory for `COUNT` tiles of `source`."""
    return gl.allocate_shared_memory(source.dtype, [COUNT] + source.block_shape, source.layout)


@gluon.jit
def barriers(COUNT: gl.constexpr, ARRIVALS: gl.constexpr) -> gl.shared_memory_descriptor:
    """A ring of `COUNT` barriers. A use of one is complete after `ARRIVALS` arrivals.

    The compiler gives its memory to other tensors after the last mention of it, but the hardware may write a barrier
    back until `mbarrier.invalidate`. So a kernel that goes on after its last wait must end with that.
    """
    ring = gl.allocate_shared_memory(gl.int64, [COUNT, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(COUNT):
        mbarrier.init(ring.index(index), ARRIVALS)
    return ring


@gluon.jit
def await_use(ring: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    """Wait until this use of a ring of barriers is complete. A consumer calls it before it reads a buffer."""
    mbarrier.wait(ring.index(use % ring.shape[0]), use // ring.shape[0] & 1)


@gluon.jit
def await_room(ring: gl.shared_memory_descriptor, use: gl.tensor) -> None:
    """Wait for the previous use of this use's barrier, if there was one. A producer calls it before it writes."""
    mbarrier.wait(ring.index(use % ring.shape[0]), (use // ring.shape[0] & 1) ^ 1)
