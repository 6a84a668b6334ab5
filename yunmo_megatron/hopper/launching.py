"""Launching a kernel in less time than Triton needs to look it up.

That counts where the GPU waits for the host: for small matrices, and in a step's first forward pass.
"""

from collections.abc import Hashable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor

_compiled: dict[tuple[int, Hashable], Any] = {}
_MOST_FORMS = 8192
"""Sizes that vary from call to call would otherwise fill `_compiled` without end."""
_OWN_FORM = frozenset({int, str, type(None)})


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


def current_stream(device: torch.device) -> int:
    """`torch.cuda.current_stream(device).cuda_stream`, as Triton gets it. The device must have its index."""
    return torch._C._cuda_getCurrentRawStream(device.index)


def launch(kernel: Any, form: Hashable, grid: tuple[int, int, int], *arguments: object, **options: int) -> None:
    """`kernel[grid](*arguments, **options)`. `form` must tell apart all calls that compile differently.

    `arguments` has all of the kernel's parameters, the constant ones too. `options` are the compiler's.
    """
    if (compiled := _compiled.get((id(kernel), form))) is not None:
        compiled[grid](*arguments)
        return
    if len(_compiled) >= _MOST_FORMS:
        _compiled.clear()
    _compiled[id(kernel), form] = kernel[grid](*arguments, **options)


def run(kernel: Any, programs: int, /, *arguments: object, **options: Any) -> None:
    """`kernel[(programs,)](*arguments, **options)`, which is quick when all of its numbers have been seen before."""
    if torch.compiler.is_compiling():  # which can follow Triton's own launch
        kernel[(programs,)](*arguments, **options)
        return
    arguments += tuple(map(options.pop, kernel.arg_names[len(arguments) :]))
    launch(kernel, (form_of(arguments), *options.items()), (programs, 1, 1), *arguments, **options)


def form_of(arguments: tuple[object, ...]) -> tuple[Hashable, ...]:
    """All about these arguments that Triton may build into a kernel for an NVIDIA GPU."""
    return tuple([argument if type(argument) in _OWN_FORM else _form(argument) for argument in arguments])


def _form(argument: Any) -> Hashable:
    if isinstance(argument, Tensor):
        return argument.dtype, argument.data_ptr() % 16, argument.get_device()
    if isinstance(argument, tuple):
        return form_of(argument)
    if hasattr(argument, "block_shape"):  # a descriptor, of Gluon's kind
        return _form(argument.base), *argument.block_shape, argument.layout, argument.padding
    return type(argument).__name__, argument  # since 1 == 1.0 == True
