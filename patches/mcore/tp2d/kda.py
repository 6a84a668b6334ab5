"""KDA and GDN on the grid: the layer's own modules project, and `KdaLayer` does what lies between."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from megatron.core.ssm.gated_delta_net.common import _GDNBase
from torch import Tensor

from yunmo_megatron.kda.gdn import GdnLayer
from yunmo_megatron.kda.layer import KdaLayer, Projected
from yunmo_patches.mcore.tp2d.modules import GridLinear


def is_on_grid(mixer: _GDNBase) -> bool:
    return isinstance(mixer.in_proj, GridLinear)


@dataclass(frozen=True, kw_only=True)
class _BetweenProjections(KdaLayer):
    """Its input is the results of the input projections side by side. Its output is that of the gated norm."""

    def _project(self, x: Tensor, large: Tensor, parts: int, *small: Tensor) -> tuple[Tensor, ...]:
        """Only the output projection comes here."""
        return (x,)


class _Kda(_BetweenProjections):
    def project(self, x: Tensor, earlier: Tensor | None = None) -> Projected:
        heads, width = len(self.weights.A_log), len(self.weights.dt_bias)
        *qkv, decay, gate, beta = x.split(width, dim=-1)
        if earlier is not None:
            qkv = [torch.cat(pair, dim=1) for pair in zip(earlier.split(width, dim=-1), qkv, strict=False)]
        return Projected(*(part.contiguous().unflatten(-1, (heads, -1)) for part in (*qkv, decay, beta, gate)))


@dataclass(frozen=True, kw_only=True)
class _Gdn(_BetweenProjections, GdnLayer):
    def _project_rows(self, x: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
        return [part.contiguous() for part in x.split(list(rows), dim=-1)]


def run_on_grid(
    mixer: _GDNBase, layer: KdaLayer, hidden: Tensor, compute: Callable[[KdaLayer, Tensor], Tensor]
) -> Tensor:
    """The mixer's output, in the outer layout. `compute` runs a layer on the `[b, S / y, ...]` tokens of the inner."""
    projected, is_gdn = mixer.in_proj(hidden)[0], isinstance(layer, GdnLayer)
    if not is_gdn:
        pairs = [(mixer.f_a_proj, mixer.f_b_proj), (mixer.g_a_proj, mixer.g_b_proj)] if mixer.two_stage_gates else []
        gates = [up(down(hidden)[0])[0] for down, up in pairs]
        projected = torch.cat([projected, *gates, mixer.beta_proj(hidden)[0]], dim=-1)
    between = (_Gdn if is_gdn else _Kda)(**vars(layer))
    return mixer.out_proj(compute(between, projected.transpose(0, 1)).transpose(0, 1))[0]
