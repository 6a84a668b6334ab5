"""Tensor-parallel communication around FP8 products. Gathers carry FP8, and sums carry the model's dtype."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ProcessGroup

from yunmo_megatron.fp8.operands import Operand


class Exchange(NamedTuple):
    """The ranks, if any, among which each step is done. Tokens are split along the first dimension."""

    gather_input: ProcessGroup | None = None
    """All-gather the input, and reduce-scatter its gradient: a column-parallel layer with sequence parallelism."""
    sum_input_gradient: ProcessGroup | None = None
    """All-reduce the input's gradient: a column-parallel layer without it."""
    scatter_output: ProcessGroup | None = None
    """Reduce-scatter the output, and all-gather its gradient: a row-parallel layer with sequence parallelism."""


def ranks(group: ProcessGroup | None) -> int:
    return 1 if group is None else group.size()


def start_gather(operand: Operand, group: ProcessGroup | None, tokens_dim: int) -> Callable[[], Operand]:
    """Start to gather all ranks' tokens, which lie along `tokens_dim`. The returned function waits for the result."""
    if group is None:
        return lambda: operand
    words = _start_gather(operand.data.view(torch.int64), group, tokens_dim)  # gloo has no FP8, and words copy faster
    whole = operand.granularity == "tensor"  # the ranks have then agreed on the scale
    scales = (lambda: operand.scales) if whole else _start_gather(operand.scales, group, 1 - tokens_dim)
    return lambda: Operand(words().view(operand.data.dtype), scales(), operand.granularity)


def _start_gather(matrix: Tensor, group: ProcessGroup, dim: int) -> Callable[[], Tensor]:
    out = matrix.new_empty(group.size() * len(matrix), matrix.shape[1])
    work = dist.all_gather_into_tensor(out, matrix, group, async_op=True)

    def wait() -> Tensor:
        work.wait()
        return out if dim == 0 else out.unflatten(0, (group.size(), -1)).transpose(0, 1).contiguous().flatten(1)

    return wait


def start_sum(matrix: Tensor, scatter: ProcessGroup | None, everywhere: ProcessGroup | None) -> Callable[[], Tensor]:
    """Start a reduce-scatter of the rows, an all-reduce, or neither. The returned function waits for the result."""
    out, work = matrix, None
    if scatter is not None:
        out = matrix.new_empty(len(matrix) // scatter.size(), matrix.shape[1])
        work = dist.reduce_scatter_tensor(out, matrix, group=scatter, async_op=True)
    elif everywhere is not None:
        work = dist.all_reduce(matrix, group=everywhere, async_op=True)

    def wait() -> Tensor:
        if work is not None:
            work.wait()
        return out

    return wait
