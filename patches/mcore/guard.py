"""Noticing that somebody watches or changes a module's calls, so that a fast path does not go around them."""

from typing import Any

from megatron.core.distributed import DistributedDataParallel


def is_hooked(module: Any) -> bool:
    """The data-parallel wrapper's hook does not count: it only waits for weights, as `ensure_params_ready` does."""
    before = [getattr(hook, "__module__", None) for hook in module._forward_pre_hooks.values()]
    others = module._forward_hooks or module._backward_hooks or module._backward_pre_hooks or "forward" in vars(module)
    return bool(others) or any(origin != DistributedDataParallel.__module__ for origin in before)
