"""Saved tensors wait in pinned host memory, and come back one step ahead of the backward pass."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor


class HostOffload:
    """Use `saving()` around each checkpointed block, and `end_of_pass()` after the last.

    Copies run on a stream of their own. The device holds the tensor in use and one in transit.
    """

    def __init__(self) -> None:
        self.host_bytes = 0
        """Host memory held, in use or waiting for reuse."""
        self._free: list[_HostBuffer] = []
        self._latest: _Parked | None = None
        self._stream: Any = None

    def saving(self) -> torch.autograd.graph.saved_tensors_hooks:
        return torch.autograd.graph.saved_tensors_hooks(self._pack, self._unpack)

    def end_of_pass(self) -> None:
        """The backward pass of what comes next does not lead into what came before."""
        if self._latest is not None:
            self._latest.release_device_copy()
        self._latest = None

    def _pack(self, tensor: Tensor) -> _Parked | Tensor:
        if not tensor.requires_grad or tensor.numel() == 0:
            return tensor.detach()
        if tensor.is_cuda and self._stream is None:
            self._stream = torch.cuda.Stream()
        if self._latest is not None:
            self._latest.release_device_copy()
        buffer = self._take(tensor.nbytes, tensor.is_cuda)
        self._latest = _Parked(tensor.detach(), buffer.bytes, self._latest, self._stream)
        weakref.finalize(self._latest, self._free.append, buffer)
        return self._latest

    @staticmethod
    def _unpack(packed: _Parked | Tensor) -> Tensor:
        return packed if isinstance(packed, Tensor) else packed.take()

    def _take(self, nbytes: int, pinned: bool) -> _HostBuffer:
        # All copies are in order on one stream, so a buffer can be reused as soon as its owner is gone.
        if fitting := [buffer for buffer in self._free if len(buffer.bytes) >= nbytes]:
            best = min(fitting, key=lambda buffer: len(buffer.bytes))
            self._free.remove(best)
            return best
        if self._free:  # too small: drop one, so that growing lengths do not pile buffers up
            self.host_bytes -= len(self._free.pop().bytes)
        self.host_bytes += nbytes
        return _HostBuffer(nbytes, pinned)


class _HostBuffer:
    """Pinned to the byte. PyTorch's pinned allocator rounds up to a power of two, wasting up to half."""

    def __init__(self, nbytes: int, pinned: bool) -> None:
        self.bytes = torch.zeros(nbytes, dtype=torch.uint8)  # touched by many threads, it pins much faster
        if pinned:
            if int(torch.cuda.cudart().cudaHostRegister(self.bytes.data_ptr(), nbytes, 0)) != 0:
                raise MemoryError(f"could not pin {nbytes / 2**30:.1f} GiB more of host memory for offloading")
            weakref.finalize(self, _unpin, self.bytes).atexit = False


def _unpin(memory: Tensor) -> None:
    torch.cuda.synchronize()
    torch.cuda.cudart().cudaHostUnregister(memory.data_ptr())


class _Parked:
    def __init__(self, tensor: Tensor, memory: Tensor, earlier: _Parked | None, stream: Any) -> None:
        self.host = memory[: tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        self.earlier = None if earlier is None else weakref.ref(earlier)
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
        """Later work on the compute stream, which may reuse the device memory, comes after the copy."""
        if self.copied is not None:
            torch.cuda.current_stream().wait_event(self.copied)
