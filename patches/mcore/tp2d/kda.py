"""KDA on the grid: the layer's own modules project, and `KdaLayer` does what lies between."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import torch
from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention
from torch import Tensor

from yunmo_megatron.kda.kernels import kernels_for
from yunmo_megatron.kda.layer import KdaLayer, Projected
from yunmo_patches.mcore.tp2d.modules import GridLinear


def is_on_grid(mixer: KimiDeltaAttention) -> bool:
    return isinstance(mixer.in_proj, GridLinear)


@dataclass(frozen=True, kw_only=True)
class _BetweenProjections(KdaLayer):
    """Its input is q, k, v, the decay, the gate and beta side by side. Its output is that of the gated norm."""

    def project(self, x: Tensor, earlier: Tensor | None = None) -> Projected:
        heads, width = len(self.weights.A_log), len(self.weights.dt_bias)
        *qkv, decay, gate, beta = x.split(width, dim=-1)
        if earlier is not None:
            qkv = [torch.cat(pair, dim=1) for pair in zip(earlier.split(width, dim=-1), qkv, strict=False)]
        return Projected(*(part.contiguous().unflatten(-1, (heads, -1)) for part in (*qkv, decay, beta, gate)))

    def output(self, out: Tensor, gate: Tensor) -> Tensor:
        norm = kernels_for(out).rms_norm_gated
        return norm(out, gate, self.weights.norm, None, activation="sigmoid", eps=self.norm_eps).flatten(2)


def run_on_grid(
    mixer: KimiDeltaAttention, layer: KdaLayer, hidden: Tensor, compute: Callable[[KdaLayer, Tensor], Tensor]
) -> Tensor:
    """The mixer's output, in the outer layout. `compute` runs a layer on the `[b, S / y, ...]` tokens of the inner."""
    parts = [mixer.in_proj(hidden)[0]]
    if mixer.two_stage_gates:
        parts += [mixer.f_b_proj(mixer.f_a_proj(hidden)[0])[0], mixer.g_b_proj(mixer.g_a_proj(hidden)[0])[0]]
    projected = torch.cat([*parts, mixer.beta_proj(hidden)[0]], dim=-1).transpose(0, 1)
    return mixer.out_proj(compute(_BetweenProjections(**vars(layer)), projected).transpose(0, 1))[0]
