"""Gated DeltaNet (GDN, arXiv:2412.06464) as a `KdaLayer`.

It differs from KDA in three ways: a head has one decay in place of one for each channel, several value heads may share
a key head, and the output gate is a SiLU. Segments and context parallelism are the same for both.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron import fp8
from yunmo_megatron.kda.layer import KdaLayer, Projected, last_tokens
from yunmo_megatron.memory.linear import project


@dataclass(frozen=True, kw_only=True)
class GdnLayer(KdaLayer):
    """A GDN layer with `h` key heads of dimension `dk`, and `hv` value heads of dimension `dv`.

    Its `weights` have no `beta_proj` and no low-rank pairs. `in_proj` gives q and k (`h * dk` rows each), v and the
    output gate (`hv * dv` each), then beta and the decay (`hv` each). `A_log` and `dt_bias` are `[hv]`.

    Args:
        key_width: `dk`.
    """

    key_width: int
    gate_activation: ClassVar[str] = "silu"

    def project(self, x: Tensor, earlier: Tensor | None = None) -> Projected:
        """See `KdaLayer.project`. The decay is `[b, s, hv, 1]`."""
        w, heads, value_width = self.weights, len(self.weights.A_log), len(self.weights.norm)
        keys = (len(w.conv) - heads * value_width) // 2
        rows = [keys, keys, heads * value_width, heads * value_width, 2 * heads]
        extended = x if earlier is None else torch.cat([earlier, x], dim=1)
        q, k, v, *rest = self._project_rows(extended, rows)
        gate, scalars = (last_tokens(part, x.shape[1]) for part in rest)
        q, k = (part.unflatten(-1, (-1, self.key_width)) for part in (q, k))
        v, beta, decay, gate = (part.unflatten(-1, (heads, -1)) for part in (v, *scalars.chunk(2, -1), gate))
        return Projected(q, k, v, decay, beta, gate)

    def decay_arguments(self, decay: Tensor) -> dict[str, object]:
        """The log decay itself, `[b, s, hv]`. It is too small to be worth computing in the kernel."""
        wide = torch.promote_types(decay.dtype, torch.float32)
        return {"g": -self.weights.A_log.to(wide).exp() * F.softplus(decay.squeeze(-1).to(wide) + self.weights.dt_bias)}

    def _project_rows(self, x: Tensor, rows: Sequence[int]) -> Sequence[Tensor]:
        if self.quantizer is None:
            return project(x, [self.weights.in_proj], [rows])
        return fp8.linear(x, self.weights.in_proj, self.quantizer, exclusive=True)[0].split(list(rows), -1)
