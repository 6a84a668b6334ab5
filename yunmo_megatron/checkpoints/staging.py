"""Host memory that holds a copy of a rank's share of a checkpoint while that is written."""

import mmap

import torch
from torch import Tensor

_ALIGNMENT, _LEAST_BLOCK = 256, 1 << 26


class HostCopies:
    """The memory is kept from one save to the next, since pinning it takes much longer than filling it."""

    def __init__(self, *, pinned: bool) -> None:
        self.pinned = pinned
        self._blocks: list[mmap.mmap] = []
        self._used: list[int] = []

    def reserve(self, size: int) -> None:
        """Add a block of at least `size` bytes."""
        block = mmap.mmap(-1, max(size, _LEAST_BLOCK), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        block.madvise(mmap.MADV_DONTFORK)  # a data loader's fork must not move pages that the GPU writes to
        if self.pinned:
            memory = torch.frombuffer(block, dtype=torch.uint8).zero_()  # maps the pages, in parallel
            if int(torch.cuda.cudart().cudaHostRegister(memory.data_ptr(), len(block), 0)) != 0:
                raise MemoryError(f"could not pin {len(block) / 2**30:.1f} GiB of host memory for --async-save")
        self._blocks.append(block)
        self._used.append(0)

    def clear(self) -> None:
        """Later copies overwrite the earlier ones."""
        self._used = [0] * len(self._blocks)

    def copy(self, tensor: Tensor) -> Tensor:
        """Start a copy, which has a storage of its own size. It is whole once the device has been synchronized."""
        if not tensor.numel():
            return torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu")
        size = -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
        free = [len(block) - used for block, used in zip(self._blocks, self._used, strict=True)]
        index = next((index for index, room in enumerate(free) if room >= size), len(free))
        if index == len(free):
            self.reserve(size)
        copy = torch.frombuffer(self._blocks[index], dtype=tensor.dtype, count=tensor.numel(), offset=self._used[index])
        self._used[index] += size
        return copy.view(tensor.shape).copy_(tensor.detach(), non_blocking=True)
