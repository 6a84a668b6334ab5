"""One CPU, seen through the `torch.cuda` calls that Megatron makes. `is_available()` stays False."""

import contextlib
import functools
import sys
from collections import defaultdict
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor


def _is_cuda(device: object) -> bool:
    if isinstance(device, str):
        return device.startswith("cuda")
    return type(device) is int or (isinstance(device, torch.device) and device.type == "cuda")


def on_cpu(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @functools.wraps(factory)
    def make(*args: object, **kwargs: object) -> Tensor:
        if _is_cuda(kwargs.get("device")):
            kwargs["device"] = "cpu"
        kwargs.pop("pin_memory", None)
        return factory(*args, **kwargs)

    return make


def moved_to_cpu(to: Callable[..., Tensor]) -> Callable[..., Tensor]:
    by_keyword = on_cpu(to)

    @functools.wraps(to)
    def move(tensor: Tensor, *args: object, **kwargs: object) -> Tensor:
        return by_keyword(tensor, *(("cpu", *args[1:]) if args and _is_cuda(args[0]) else args), **kwargs)

    return move


def typed_as_cuda(type_of: Callable[..., Any]) -> Callable[..., Any]:
    """Megatron's optimizers tell precisions apart by names such as `torch.cuda.FloatTensor`."""

    @functools.wraps(type_of)
    def name(tensor: Tensor, *args: object, **kwargs: object) -> Any:
        result = type_of(tensor, *args, **kwargs)
        if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    return name


def unchanged(tensor: Tensor, *_: object, **__: object) -> Tensor:
    return tensor


class Event:
    """Work on a CPU is done when its call returns, so there is never anything to wait for."""

    def __init__(self, *_: object, **__: object) -> None:
        pass

    def record(self, stream: object = None) -> None:
        pass

    def wait(self, stream: object = None) -> None:
        pass

    def synchronize(self) -> None:
        pass

    def query(self) -> bool:
        return True


class Stream(Event):
    def wait_stream(self, stream: "Stream") -> None:
        pass

    def wait_event(self, event: Event) -> None:
        pass

    def record_event(self, event: Event | None = None) -> Event:
        return event or Event()


_STREAM = Stream()


def current_stream(device: object = None) -> Stream:
    return _STREAM


def stream(stream: Stream | None) -> contextlib.nullcontext[None]:
    return contextlib.nullcontext()


def current_device() -> int:
    return 0


def device_count() -> int:
    """Megatron sets up its process groups and random streams only if there is a device."""
    return int(sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."))


def set_device(device: object) -> None:
    pass


def synchronize(device: object = None) -> None:
    pass


def is_current_stream_capturing() -> bool:
    return False


def memory_stats(device: object = None) -> dict[str, int]:
    return defaultdict(int)


def get_device_properties(device: object = None) -> SimpleNamespace:
    """Reported as a generation that needs no CUDA_DEVICE_MAX_CONNECTIONS."""
    return SimpleNamespace(name="CPU", major=10, minor=0, total_memory=0, multi_processor_count=1)


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


def initial_seed() -> int:
    return torch.default_generator.initial_seed()


def get_rng_state(device: object = "cuda") -> Tensor:
    return torch.default_generator.get_state()


def set_rng_state(new_state: Tensor, device: object = "cuda", graph_safe: bool = False) -> None:
    torch.default_generator.set_state(new_state)
