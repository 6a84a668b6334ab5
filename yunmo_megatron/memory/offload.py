"""Offloading saved activations to pinned host memory, and prefetching them for the backward pass."""

from __future__ import annotations

import weakref

import torch
from torch import Tensor


class HostOffload:
    """Moves the tensors that autograd saves to host memory until the backward pass needs them.

    Use `saving()` around each checkpointed block, and call `end_of_pass()` after the last block of a forward pass.
    Copies run on a separate CUDA stream. When the backward pass takes a tensor, the one saved before it is prefetched,
    so the GPU holds the tensor in use and one in transit.
    """

    def __init__(self) -> None:
        self.host_bytes = 0
        """Bytes of host memory allocated, whether in use or waiting for reuse."""
        self._free: list[_HostBuffer] = []
        self._latest: _OffloadedTensor | None = None
        self._stream: torch.cuda.Stream | None = None

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        """A context manager within which saved tensors that require gradients are offloaded."""
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def end_of_pass(self) -> None:
        """Mark the end of a forward pass: free its last tensor's GPU copy, and do not prefetch across this point."""
        if self._latest is not None:
            self._latest.release_device_copy()
        self._latest = None

    def _pack(self, tensor: Tensor) -> _OffloadedTensor | Tensor:
        if not tensor.requires_grad or tensor.numel() == 0:
            return tensor.detach()
        if tensor.is_cuda and self._stream is None:
            self._stream = torch.cuda.Stream()
        if self._latest is not None:
            self._latest.release_device_copy()
        buffer = self._acquire_buffer(tensor.nbytes, tensor.is_cuda)
        self._latest = _OffloadedTensor(tensor.detach(), buffer.bytes, self._latest, self._stream)
        weakref.finalize(self._latest, self._free.append, buffer)
        return self._latest

    @staticmethod
    def _unpack(packed: _OffloadedTensor | Tensor) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed.take()

    def _acquire_buffer(self, nbytes: int, pinned: bool) -> _HostBuffer:
        # All copies are in order on one stream, so a buffer can be reused as soon as its owner is gone.
        if fitting := [buffer for buffer in self._free if len(buffer.bytes) >= nbytes]:
            best = min(fitting, key=lambda buffer: len(buffer.bytes))
            self._free.remove(best)
            return best
        if self._free:  # all are too small: free one, so that buffers do not pile up as sequences grow
            self.host_bytes -= len(self._free.pop().bytes)
        self.host_bytes += nbytes
        return _HostBuffer(nbytes, pinned)


class _HostBuffer:
    """Host memory pinned at its exact size. PyTorch's allocator rounds up to a power of two, wasting up to half."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        self.bytes = torch.zeros(nbytes, dtype=torch.uint8)  # zeroing maps the pages in parallel: faster to pin
        if pinned:
            if int(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), nbytes, 0)) != 0:
                raise MemoryError(f"could not pin {nbytes / 2**30:.1f} GiB more of host memory for offloading")
            weakref.finalize(self, _unpin, self.bytes).atexit = False


def _unpin(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class _OffloadedTensor:
    """One saved tensor: its host copy, its device copy while there is one, and the tensor saved before it."""

    def __init__(
        self, tensor: Tensor, memory: Tensor, earlier: _OffloadedTensor | None, stream: torch.cuda.Stream | None
    ) -> None:
        self.host = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self.earlier = None if earlier is None else weakref.ref(earlier)
        self.copied: torch.cuda.Event | None
        self.device, self.stream, self.copied = tensor.device, stream if tensor.is_cuda else None, None
        self.on_device: Tensor | None = tensor
        self._copy(self.host, tensor)

    def release_device_copy(self) -> None:
        self._wait()
        self.on_device = None

    def fetch(self) -> None:
        if self.on_device is None:
            self.on_device = torch.empty_like(self.host, device=self.device)
            self._copy(self.on_device, self.host)

    def take(self) -> Tensor:
        self.fetch()
        tensor = self.on_device
        self.release_device_copy()
        if self.earlier and (earlier := self.earlier()):
            earlier.fetch()
        assert tensor is not None
        return tensor

    def _copy(self, destination: Tensor, source: Tensor) -> None:
        if self.stream is None:
            destination.copy_(source)
            return
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            destination.copy_(source, non_blocking=True)
        self.copied = self.stream.record_event()

    def _wait(self) -> None:
        """Make the compute stream wait for the copy, since its later work may read or reuse the device memory."""
        if self.copied is not None:
            torch.cuda.current_stream().wait_event(self.copied)
