"""A process group whose other ranks do not exist. It counts each collective, and fills in results of the true shape.

It answers as if every other rank held what this one holds. So counts of tokens, and sizes of pickled objects, agree
with the tensors that follow them. A reduction gives this rank's own term, which keeps values in their usual range.

PyTorch's own `fake` backend counts nothing, and leaves most results uninitialized.
"""
# ProcessGroup's methods have convenience overloads, which torch.distributed's own functions never call.
# mypy: disable-error-code="override"

from collections.abc import Callable, Sequence
from datetime import timedelta

import torch
import torch.distributed as dist
from torch import Tensor

from yunmo_megatron.rehearsal.results import Collective, Operation

BACKEND = "rehearsal"
_RECEIVED_STD = 0.1

Counting = Callable[[Collective, int], None]
"""Gets each call on a group of several ranks, and the bytes of its whole tensor."""


def register_backend(count: Counting) -> None:
    def create(options: dist.distributed_c10d._DistributedBackendOptions, _: object) -> StandInGroup:
        ranks = options.global_ranks_in_group or range(options.group_size)  # the default group lists none
        return StandInGroup(options.group_rank, tuple(ranks), count)

    dist.Backend.register_backend(BACKEND, create, extended_api=True, devices=["cpu", "cuda"])


class _Work(dist.Work):
    """As NCCL's does, it keeps its tensors alive until `wait`, which orders the caller's stream after the result."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        super().__init__()
        self.tensors = list(tensors)
        self.done = torch.cuda.current_stream().record_event() if any(t.is_cuda for t in tensors) else None

    def wait(self, timeout: timedelta | None = None) -> bool:
        if self.done is not None:
            torch.cuda.current_stream().wait_event(self.done)
        self.tensors.clear()
        return True

    def is_completed(self) -> bool:
        return self.done is None or self.done.query()


@torch.no_grad()
def _fill(output: Tensor, source: Tensor) -> None:
    """Repeat `source` until `output` is full."""
    if output.numel() == source.numel():
        output.copy_(source.reshape(output.shape))
    elif not source.numel():
        output.zero_()
    else:
        flat, source = output.view(-1), source.reshape(-1)
        whole = len(flat) - len(flat) % len(source)
        flat[:whole].view(-1, len(source)).copy_(source)
        flat[whole:].copy_(source[: len(flat) - whole])


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage().data_ptr() == second.untyped_storage().data_ptr()


class StandInGroup(dist.ProcessGroup):
    """It has no backend, so an operation that is not defined here fails, and cannot go uncounted."""

    def __init__(self, rank: int, ranks: tuple[int, ...], count: Counting) -> None:
        super().__init__(rank, len(ranks))  # type: ignore[call-arg]
        self._ranks, self._count, self._name, self._description = ranks, count, "", ""

    def getBackendName(self) -> str:
        return BACKEND

    def setGroupName(self, name: str) -> None:
        self._name = name

    def getGroupName(self) -> str:
        return self._name

    def setGroupDesc(self, description: str) -> None:
        self._description = description

    def getGroupDesc(self) -> str:
        return self._description

    def _done(
        self, operation: Operation, whole: Sequence[Tensor], others: Sequence[Tensor] = (), peer: int | None = None
    ) -> _Work:
        if self.size() > 1:
            ranks = self._ranks if peer is None else (self._ranks[self.rank()], self._ranks[peer])
            name = self._description.lower().replace("_group", "").replace("default_pg", "world")
            self._count(Collective(operation, name, ranks), sum(tensor.nbytes for tensor in whole))
        return _Work([*whole, *others])

    def barrier(self, opts: object = None) -> _Work:
        return self._done("barrier", [])

    def allreduce(self, tensors: list[Tensor], opts: object = None) -> _Work:
        return self._done("all_reduce", tensors)

    allreduce_coalesced = allreduce

    def reduce(self, tensors: list[Tensor], opts: object = None) -> _Work:
        return self._done("reduce", tensors)

    def broadcast(self, tensors: list[Tensor], opts: object = None) -> _Work:
        return self._done("broadcast", tensors)

    def allgather(self, outputs: list[list[Tensor]], inputs: list[Tensor], opts: object = None) -> _Work:
        for parts, own in zip(outputs, inputs, strict=True):
            for part in parts:
                if not _share_memory(part, own):
                    _fill(part, own)
        return self._done("all_gather", [part for parts in outputs for part in parts], inputs)

    def allgather_into_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None
    ) -> _Work:
        """Weights are gathered in place. The other ranks' shards then keep their values, as if never updated."""
        for output, own in zip(outputs, inputs, strict=True):
            if not _share_memory(output, own):
                _fill(output, own)
        return self._done("all_gather", outputs, inputs)

    def _allgather_base(self, output: Tensor, own: Tensor, opts: object = None) -> _Work:
        return self.allgather_into_tensor_coalesced([output], [own])

    def reduce_scatter(self, outputs: list[Tensor], inputs: list[list[Tensor]], opts: object = None) -> _Work:
        for output, parts in zip(outputs, inputs, strict=True):
            _fill(output, parts[self.rank()])
        return self._done("reduce_scatter", [part for parts in inputs for part in parts], outputs)

    def reduce_scatter_tensor_coalesced(
        self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None
    ) -> _Work:
        for output, whole in zip(outputs, inputs, strict=True):
            _fill(output, whole.reshape(self.size(), output.numel())[self.rank()])
        return self._done("reduce_scatter", inputs, outputs)

    def _reduce_scatter_base(self, output: Tensor, whole: Tensor, opts: object = None) -> _Work:
        return self.reduce_scatter_tensor_coalesced([output], [whole])

    def alltoall_base(
        self, output: Tensor, sent: Tensor, output_sizes: object, input_sizes: object, opts: object = None
    ) -> _Work:
        _fill(output, sent)
        return self._done("all_to_all", [sent], [output])

    def alltoall(self, outputs: list[Tensor], inputs: list[Tensor], opts: object = None) -> _Work:
        for output, sent in zip(outputs, inputs, strict=True):
            _fill(output, sent)
        return self._done("all_to_all", inputs, outputs)

    def send(self, tensors: list[Tensor], peer: int, tag: int) -> _Work:
        return self._done("send", tensors, peer=peer)

    def recv(self, tensors: list[Tensor], peer: int, tag: int) -> _Work:
        """Noise, since a GPU multiplies zeros faster than real activations."""
        for tensor in tensors:
            tensor.detach().normal_(std=_RECEIVED_STD) if tensor.is_floating_point() else tensor.zero_()
        return self._done("receive", tensors, peer=peer)
