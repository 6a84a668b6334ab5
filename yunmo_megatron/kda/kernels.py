"""The choice between FLA's GPU kernels and the plain PyTorch references."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.kda import reference
from yunmo_megatron.sequence import Documents


class Kernels(NamedTuple):
    """The three operators of a KDA layer, with FLA's signatures."""

    chunk_kda: Callable[..., Any]
    causal_conv1d: Callable[..., Any]
    rms_norm_gated: Callable[..., Tensor]


def kernels_for(tensor: Tensor) -> Kernels:
    """FLA's kernels if `tensor` is on a GPU and not fp64; otherwise the references."""
    if not tensor.is_cuda or tensor.dtype == torch.float64:
        return Kernels(reference.reference_chunk_kda, reference.causal_conv1d, reference.rms_norm_gated)
    from fla.modules.causal_conv1d import causal_conv1d
    from fla.modules.norm.fused_norm_gate import rms_norm_gated
    from fla.ops.kda import chunk_kda

    return Kernels(chunk_kda, causal_conv1d, rms_norm_gated)


def direct_gradients_for(q: Tensor, k: Tensor, v: Tensor) -> Callable[..., list[Tensor | None]] | None:
    """`chunk_kda_gradients`, which is faster than recomputing `chunk_kda`, if it supports these inputs; else None."""
    if not q.is_cuda:
        return None
    from yunmo_megatron.kda import fla_gradients

    return fla_gradients.chunk_kda_gradients if fla_gradients.supports(q, k, v) else None


def document_arguments(documents: Documents | None, device: torch.device) -> dict[str, Tensor]:
    """The keyword arguments that tell FLA of packed `documents` on `device`; empty for a single document.

    They include a CPU copy of `cu_seqlens`, so that FLA does not wait for the GPU to read it.
    """
    if documents is None or len(documents) == 1:
        return {}
    return {"cu_seqlens": documents.cu_seqlens(device), "cu_seqlens_cpu": documents.cu_seqlens()}
