"""Run Megatron's loop on CPU ranks over gloo, with plain PyTorch in place of Triton kernels."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from importlib import import_module
from typing import Any

from yunmo_megatron import Patch, Settings
from yunmo_patches import FLA, MEGATRON, MODEL, VALIDATE_ARGS

patch = Patch("cpu", device="cpu", order=1, requires=["compat"], supports=MEGATRON | FLA, precedes=MODEL)


def _stand_in(target: str, module: str, name: str) -> None:
    """The target becomes `name` of `module`."""
    patch.assign(target)(lambda _, settings: getattr(import_module(module), name))


def _redirect(target: str, name: str) -> None:
    """The target goes through `name` of the support module, which maps CUDA devices to the CPU."""
    patch.assign(target)(lambda original, settings: getattr(import_module(_DEVICE), name)(original))


_DEVICE = "yunmo_patches.mcore.platform.cpu_device"
for _name in ("empty", "zeros", "ones", "full", "tensor", "as_tensor", "arange", "rand", "randn", "randint", "eye"):
    _redirect(f"torch:{_name}", "on_cpu")
for _name in ("empty_like", "zeros_like", "Tensor.new_empty", "Tensor.new_zeros"):
    _redirect(f"torch:{_name}", "on_cpu")
_redirect("torch:Tensor.to", "moved_to_cpu")
_redirect("torch:Tensor.type", "typed_as_cuda")
_stand_in("torch:Tensor.cuda", _DEVICE, "unchanged")
_stand_in("torch:Tensor.pin_memory", _DEVICE, "unchanged")
for _name in (
    *("current_device", "device_count", "set_device", "synchronize", "get_device_properties"),
    *("current_stream", "stream", "Stream", "Event", "is_current_stream_capturing"),
    *("manual_seed", "get_rng_state", "set_rng_state"),
):
    _stand_in(f"torch.cuda:{_name}", _DEVICE, _name)
_stand_in("megatron.core.tensor_parallel.random:_set_cuda_rng_state", _DEVICE, "set_rng_state")

_REFERENCE = "yunmo_megatron.kda.reference"
_stand_in("fla.ops.kda:chunk_kda", _REFERENCE, "reference_chunk_kda")
_stand_in("fla.modules.causal_conv1d:causal_conv1d", _REFERENCE, "causal_conv1d")
_stand_in("fla.modules.norm.l2norm:l2norm", _REFERENCE, "l2norm")
_stand_in("fla.modules.norm.fused_norm_gate:rms_norm_gated", _REFERENCE, "rms_norm_gated")


@patch.before(VALIDATE_ARGS, "args")
def use_gloo(arguments: dict[str, Any], settings: Settings) -> None:
    arguments["args"].distributed_backend = "gloo"


@patch.before("megatron.training.initialize:initialize_megatron", "allow_no_cuda")
def allow_no_cuda(arguments: dict[str, Any], settings: Settings) -> None:
    arguments["allow_no_cuda"] = True


@patch.wrap("megatron.core.transformer.moe.moe_utils:maybe_move_tensor_to_cpu")
def convert_host_tensors_too(
    original: Callable[..., Any], settings: Settings, tensor: Any, as_numpy: bool = False, *args: Any, **kwargs: Any
) -> Any:
    return tensor.numpy() if as_numpy and hasattr(tensor, "numpy") else tensor


@patch.wrap("megatron.training.kernel_warmup:warmup_training_kernels")
@patch.wrap("megatron.training.initialize:_warmup_jit_function")
def nothing_to_warm_up(original: Callable[..., None], settings: Settings, *args: Any, **kwargs: Any) -> None:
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
