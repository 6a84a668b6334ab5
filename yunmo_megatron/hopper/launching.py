"""Launching a kernel in less time than Triton needs to look it up, for kernels that run for only microseconds."""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch

_compiled: dict[tuple[int, Hashable], Any] = {}


class Address(NamedTuple):
    """What a descriptor needs of a tensor. One that is cached must not keep the tensor alive."""

    pointer: int
    dtype: torch.dtype

    def data_ptr(self) -> int:
        return self.pointer


def on_device(device: torch.device) -> AbstractContextManager[object]:
    """Triton launches on the current GPU. Asking whether this is that one is quicker than making it so."""
    is_other = device.type == "cuda" and device.index != torch.cuda.current_device()
    return torch.cuda.device(device) if is_other else nullcontext()


def launch(kernel: Any, form: Hashable, grid: tuple[int, int, int], *arguments: object, **options: int) -> None:
    """`kernel[grid](*arguments, **options)`. `form` must tell apart all calls that compile differently."""
    if (compiled := _compiled.get((id(kernel), form))) is not None:
        compiled[grid](*arguments)
    else:
        _compiled[id(kernel), form] = kernel[grid](*arguments, **options)
