"""The choice between our GPU kernels, FLA's, and the plain PyTorch references."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yunmo_megatron import hopper
from yunmo_megatron.kda import reference
from yunmo_megatron.kda.arguments import Call, as_kda, by_name, document_bounds, end_to_end
from yunmo_megatron.sequence import Documents

_OPTIONS = frozenset(Call._fields)
_switched_off = False


class Kernels(NamedTuple):
    """The three operators of a KDA layer, with FLA's signatures."""

    chunk_kda: Callable[..., Any]
    causal_conv1d: Callable[..., Any]
    rms_norm_gated: Callable[..., Tensor]


def kernels_for(tensor: Tensor) -> Kernels:
    """The references for a CPU or fp64; otherwise GPU kernels, which are ours where they apply and FLA's elsewhere."""
    if not tensor.is_cuda or tensor.dtype == torch.float64:
        return Kernels(reference.reference_chunk_kda, reference.causal_conv1d, reference.rms_norm_gated)
    return Kernels(_delta_rule, _convolution, _gated_norm)


def chunk_kda(q: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    """FLA's `chunk_kda` on the fastest kernels that serve the call. `reference_chunk_kda` describes the arguments.

    Ours serve what `why_not_ours` accepts, given `use_qk_l2norm_in_kernel` and, for KDA, no shared key heads.
    """
    return kernels_for(q).chunk_kda(**by_name((q, *args), options))


def why_not_ours(device: torch.device, dtype: torch.dtype, key_width: int, value_width: int) -> str | None:
    """The reason why the delta rule on such heads takes FLA's kernels, or None if it takes ours."""
    if reason := _obstacle(device, dtype):
        return reason
    return None if key_width in (64, 128) and value_width in (64, 128, 256) else f"heads of {key_width} x {value_width}"


def fla_lacks_gdn() -> bool:
    """Whether FLA refuses Gated DeltaNet's backward pass, which some Triton releases compile wrongly for Hopper."""
    from fla.utils import IS_NVIDIA_HOPPER, TRITON_ABOVE_3_7_1

    return IS_NVIDIA_HOPPER and not TRITON_ABOVE_3_7_1


@contextmanager
def fla_only() -> Iterator[None]:
    """Within this block, every thread of the process takes FLA's kernels in place of ours."""
    global _switched_off
    before, _switched_off = _switched_off, True
    try:
        yield
    finally:
        _switched_off = before


def direct_gradients_for(q: Tensor, k: Tensor, v: Tensor) -> Callable[..., list[Tensor | None]] | None:
    """A function like `chunk_kda_gradients`, faster than recomputing `chunk_kda`, if one supports these inputs."""
    if not q.is_cuda:
        return None
    from yunmo_megatron.kda import fla_gradients

    return _direct_gradients if fla_gradients.supports(q, k, v) else None


def document_arguments(documents: Documents | None, device: torch.device) -> dict[str, Tensor]:
    """The keyword arguments that tell a kernel of packed `documents` on `device`; empty for a single document.

    They include a CPU copy of `cu_seqlens`, so that nothing waits for the GPU to read it.
    """
    if documents is None or len(documents) == 1:
        return {}
    return {"cu_seqlens": documents.cu_seqlens(device), "cu_seqlens_cpu": documents.cu_seqlens()}


def _obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    return "as set" if _switched_off else hopper.obstacle(device, dtype)


def _is_ours(call: Call) -> bool:
    q, k, v = call[:3]
    usual = call.use_qk_l2norm_in_kernel and not call.return_intermediate_states
    usual &= q.shape[2] == v.shape[2] or call.g.dim() == 3
    alike = q.dtype == k.dtype == v.dtype and q.numel() > 0
    return usual and alike and not why_not_ours(q.device, q.dtype, q.shape[3], v.shape[3])


def _delta_rule(*args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    foreign = [options[name] for name in options.keys() - _OPTIONS]
    call = Call(*args, **{name: value for name, value in options.items() if name in _OPTIONS})
    if call.g.dim() == 3:
        return _one_decay_a_head(call, {name: options[name] for name in options.keys() - _OPTIONS})
    if _is_ours(call) and all(value is None or value is False for value in foreign):
        from yunmo_megatron.kda.chunks.operator import delta_rule

        return delta_rule(call)
    from fla.ops.kda import chunk_kda

    return chunk_kda(*args, **options)


def _one_decay_a_head(call: Call, foreign: dict[str, Any]) -> tuple[Tensor, Tensor | None]:
    """Gated DeltaNet: on our kernels for it, or FLA's, or else on those for KDA."""
    plain = not (call.use_gate_in_kernel or call.use_beta_sigmoid_in_kernel or any(foreign.values()))
    if plain and _is_ours(call):
        from yunmo_megatron.kda.gdn_operator import gated_delta_rule

        return gated_delta_rule(call)
    if not fla_lacks_gdn() and call.lower_bound is None:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        return chunk_gated_delta_rule(**call._asdict(), **foreign)
    return _delta_rule(**as_kda(call)._asdict(), **foreign)


def _direct_gradients(
    *tensors: Any, dout: Tensor, dfinal: Tensor | None, into: Sequence[Tensor | None], **options: Any
) -> list[Tensor | None]:
    named = dict(zip(("q", "k", "v", "g", "beta", "initial_state", "A_log", "dt_bias"), tensors, strict=True))
    if _is_ours(call := Call(**named, **options)):
        from yunmo_megatron.kda.chunks.operator import delta_rule_gradients

        return delta_rule_gradients(call, dout, dfinal, into)
    from yunmo_megatron.kda.fla_gradients import chunk_kda_gradients

    return chunk_kda_gradients(*tensors, dout=dout, dfinal=dfinal, into=into, **options)


def _convolution(x: Tensor, weight: Tensor, *args: Any, **options: Any) -> tuple[Tensor, Tensor | None]:
    plain = not args and options.keys() - {"cu_seqlens", "cu_seqlens_cpu"} == {"activation"}
    if (
        plain
        and options["activation"] == "silu"
        and weight.shape == (x.shape[2], 4)
        and not _obstacle(x.device, x.dtype)
    ):
        from yunmo_megatron.kda.chunks.convolution import convolve

        on_host = options.get("cu_seqlens_cpu")
        bounds = document_bounds(x, options.get("cu_seqlens") if on_host is None else on_host)
        return convolve(x.flatten(0, 1), weight, end_to_end(bounds, len(x))).view(x.shape), None
    from fla.modules.causal_conv1d import causal_conv1d

    return causal_conv1d(x, weight, *args, **options)


def _gated_norm(x: Tensor, gate: Tensor, weight: Tensor, bias: Tensor | None, *args: Any, **options: Any) -> Tensor:
    plain = bias is None and not args and options.keys() == {"activation", "eps"} and options["activation"] == "sigmoid"
    if plain and x.shape == gate.shape and x.shape[-1] in (64, 128, 256) and not _obstacle(x.device, x.dtype):
        from yunmo_megatron.kda.chunks.gated_norm import gated_norm

        return gated_norm(x, gate, weight, options["eps"])
    from fla.modules.norm.fused_norm_gate import rms_norm_gated

    return rms_norm_gated(x, gate, weight, bias, *args, **options)
