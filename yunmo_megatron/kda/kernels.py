"""FLA's kernels for tensors on a GPU, and the references for any others."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.kda import reference
from yunmo_megatron.sequence import Documents


class Kernels(NamedTuple):
    chunk_kda: Callable[..., Any]
    causal_conv1d: Callable[..., Any]
    rms_norm_gated: Callable[..., Tensor]


def kernels_for(tensor: Tensor) -> Kernels:
    if not tensor.is_cuda or tensor.dtype == torch.float64:
        return Kernels(reference.reference_chunk_kda, reference.causal_conv1d, reference.rms_norm_gated)
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.kda import chunk_kda

    return Kernels(chunk_kda, causal_conv1d, rms_norm_gated)


def direct_gradients_for(q: Tensor, k: Tensor, v: Tensor) -> Callable[..., list[Any]] | None:
    """A quicker way to the gradients of `chunk_kda` than a replay, where these inputs have one."""
    if not q.is_cuda:
        return None
    from yunmo_megatron.kda import fla_gradients

    return fla_gradients.chunk_kda_gradients if fla_gradients.supports(q, k, v) else None


def document_arguments(documents: Documents | None, device: torch.device) -> dict[str, Tensor]:
    """FLA's arguments for packed input. With the host's copy it does not have to wait for the GPU."""
    if documents is None or len(documents) == 1:
        return {}
    return {"cu_seqlens": documents.cu_seqlens(device), "cu_seqlens_cpu": documents.cu_seqlens()}
