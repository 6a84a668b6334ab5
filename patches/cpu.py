"""Run Megatron's loop on CPU ranks over gloo, with plain PyTorch in place of Triton kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Patch, Settings
from yunmo_patches import FLA, MEGATRON, MODEL, VALIDATE_ARGS
from yunmo_patches.parts import cpu_stand_ins, cpu_sums, gloo

if TYPE_CHECKING:
    from torch import Tensor

patch = Patch("cpu", device="cpu", order=1, requires=["compat"], supports=MEGATRON | FLA, precedes=MODEL)
patch.include(cpu_stand_ins.changes, cpu_sums.changes, gloo.changes)


@patch.before(VALIDATE_ARGS, "args")
def use_gloo(arguments: dict[str, Any], settings: Settings) -> None:
    arguments["args"].distributed_backend = "gloo"


@patch.before("megatron.training.initialize:initialize_megatron", "allow_no_cuda")
def allow_no_cuda(arguments: dict[str, Any], settings: Settings) -> None:
    arguments["allow_no_cuda"] = True


@patch.wrap("megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu")
def convert_host_tensors_too(
    original: Callable[..., Any],
    settings: Settings,
    tensor: Tensor,
    as_numpy: bool = False,
    *args: object,
    **kwargs: object,
) -> Any:
    return tensor.numpy() if as_numpy and hasattr(tensor, "numpy") else tensor


@patch.wrap("megatron.training.kernel_warmup:warmup_training_kernels")
@patch.wrap("megatron.training.initialize:_warmup_jit_function")
def skip_warm_up(original: Callable[..., None], settings: Settings, *args: object, **kwargs: object) -> None:
    return None


@patch.setup
def run_eagerly(settings: Settings) -> Iterator[None]:
    """Megatron compiles small functions, which on CPU needs a C++ compiler and gains nothing."""
    import logging

    import torch

    # With one generator for both, this warning would come at every use of the tensor-parallel one.
    logger = logging.getLogger("megatron.core.tensor_parallel.random")

    def keep(record: logging.LogRecord) -> bool:
        return "CPU RNG state changed" not in record.getMessage()

    settings.note("gloo; PyTorch references stand in for Triton kernels")
    logger.addFilter(keep)
    try:
        with torch.compiler.set_stance("force_eager"):
            yield
    finally:
        logger.removeFilter(keep)
