"""What takes the place of `torch.cuda` and of FLA's kernels on a CPU."""

from importlib import import_module

from yunmo_megatron import Changes

changes = Changes()
_DEVICE, _REFERENCE = "yunmo_patches.mcore.platform.cpu_device", "yunmo_megatron.kda.reference"


def _stand_in(target: str, module: str, name: str) -> None:
    """The target becomes `name` of `module`."""
    changes.assign(target, name="kda_references" if module == _REFERENCE else "cpu_for_cuda")(
        lambda _, settings: getattr(import_module(module), name)
    )


def _redirect(target: str, name: str) -> None:
    """The target goes through `name` of `cpu_device`, which maps CUDA devices to the CPU."""
    changes.assign(target, name="cpu_for_cuda")(
        lambda original, settings: getattr(import_module(_DEVICE), name)(original)
    )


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
    *("manual_seed", "initial_seed", "get_rng_state", "set_rng_state", "memory_stats"),
):
    _stand_in(f"torch.cuda:{_name}", _DEVICE, _name)
_stand_in("megatron.core.tensor_parallel.random:_set_cuda_rng_state", _DEVICE, "set_rng_state")

_stand_in("fla.ops.kda:chunk_kda", _REFERENCE, "reference_chunk_kda")
_stand_in("fla.ops.gated_delta_rule:chunk_gated_delta_rule", _REFERENCE, "reference_chunk_kda")
_stand_in("fla.modules.causal_conv1d:causal_conv1d", _REFERENCE, "causal_conv1d")
_stand_in("fla.modules.norm.l2norm:l2norm", _REFERENCE, "l2norm")
_stand_in("fla.modules.norm.fused_norm_gate:rms_norm_gated", _REFERENCE, "rms_norm_gated")
