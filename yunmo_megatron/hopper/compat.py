"""All that the kernels need to know about the differences between the releases in `hopper.TRITON_VERSIONS`."""

import triton
from packaging.version import Version
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.ampere import async_copy
from triton.experimental.gluon.language.nvidia.hopper import tma

sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier  # renamed in 3.7
"""Wait for all warps of this partition of `warp_specialize`; outside one, for all warps that the program began with."""

tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared  # renamed in 3.8
"""`tma_load(descriptor, corner, barrier, buffer, predicate=True)` starts copying a tile into shared memory."""

tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global  # renamed in 3.8
"""`tma_store(descriptor, corner, buffer)` starts copying a tile out of shared memory."""

gather_load = getattr(async_copy, "async_load", None) or async_copy.async_copy_global_to_shared  # renamed in 3.8
"""`gather_load(buffer, pointers)` starts copying from any addresses into shared memory."""

COPIES_REGISTER_OPERANDS = gl.constexpr(Version(triton.__version__).release >= (3, 9))
"""Whether a left operand of `warpgroup_mma` that stays in registers throughout a loop takes twice as many of them.
Triton copies such an operand before each product, and the `ptxas` of 3.9 no longer removes the copy."""
