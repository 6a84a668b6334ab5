"""A whole KDA layer as a function of its weights: projections, convolution, delta rule, gated norm, output.

Tensors are batch first. With the weights of some heads, the result is those heads' share of the output.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.kda.kernels import document_arguments, kernels_for
from yunmo_megatron.memory.linear import project
from yunmo_megatron.memory.scan import Piece, Tensors, serial_scan
from yunmo_megatron.sequence import Documents, Segment, plan_segments


class KdaWeights(NamedTuple):
    in_proj: Tensor
    """Rows for q, k and v; then for the decay and the output gate, unless those have two stages."""
    beta_proj: Tensor
    conv: Tensor
    """`[3 * heads * head_dim, 1, width]`, for q, k and v."""
    A_log: Tensor
    dt_bias: Tensor
    norm: Tensor
    out_proj: Tensor
    f_a_proj: Tensor | None = None
    """The decay's two stages are `f`, the output gate's are `g`."""
    f_b_proj: Tensor | None = None
    g_a_proj: Tensor | None = None
    g_b_proj: Tensor | None = None


class Projected(NamedTuple):
    """Each is `[b, s, heads, head_dim]`, but for `beta`, whose last dimension is 1."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor
    gate: Tensor


@dataclass(frozen=True, kw_only=True)
class KdaLayer:
    weights: KdaWeights
    norm_eps: float
    safe_gate: bool = False
    lower_bound: float | None = None
    kernel: Callable[..., Any] | None = None
    """In place of `chunk_kda`."""

    @property
    def lookback(self) -> int:
        """Earlier tokens that the convolution sees."""
        return self.weights.conv.shape[-1] - 1

    def __call__(self, x: Tensor, documents: Documents | None = None) -> Tensor:
        """`[b, s, hidden]` to the same."""
        parts = self.project(x)
        return self.output(self.recur(self.convolve(parts[:3], documents), parts, documents)[0], parts.gate)

    def by_segments(self, x: Tensor, segment_tokens: int, documents: Documents | None = None) -> Tensor:
        """The same, with a working set of one segment."""
        whole = documents or Documents((0, x.shape[1]))

        def step(segment: Segment, inputs: Tensors, carried: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
            out, handed_on = replace(self, weights=KdaWeights(*weights)).one_segment(inputs[0], whole, segment, carried)
            return [out], handed_on

        pieces = []
        for segment in plan_segments(whole.bounds, segment_tokens):
            rows = slice(None), segment.rows
            pieces.append(Piece([rows], [rows], partial(step, segment)))
        return serial_scan(pieces, [x], self.weights, [x.shape])[0]

    def one_segment(self, x: Tensor, whole: Documents, segment: Segment, carried: Tensors) -> tuple[Tensor, Tensors]:
        """`x` is that segment of `whole`. A cut in a document passes on the state and the convolution's tail."""
        window = whole.window(segment.start, segment.stop)
        state, tail = carried if segment.resumes else (None, None)
        parts = self.project(x, tail)
        qkv = self.convolve(parts[:3], None if segment.resumes else window, keep=x.shape[1])
        out, state = replace(self, kernel=None).recur(
            qkv,
            parts,
            window,
            initial_state=state,
            output_final_state=segment.pauses,
            disable_recompute=torch.is_grad_enabled(),  # the replay is the recompute
        )
        handed_on = [state, x[:, x.shape[1] - self.lookback :].clone()] if segment.pauses else []
        return self.output(out, parts.gate), handed_on

    def project(self, x: Tensor, earlier: Tensor | None = None) -> Projected:
        """With `earlier` tokens, for the convolution to look back on, q, k and v are that much longer."""
        w, heads = self.weights, len(self.weights.A_log)
        extended = x if earlier is None else torch.cat([earlier, x], dim=1)
        if w.f_a_proj is None or w.f_b_proj is None or w.g_a_proj is None or w.g_b_proj is None:
            q, k, v, *rest = project(extended, [w.in_proj, w.beta_proj], [5, 1])
            decay, gate, beta = (_last(part, x.shape[1]) for part in rest)
        else:
            q, k, v, *rest = project(extended, [w.in_proj, w.f_a_proj, w.g_a_proj, w.beta_proj], [3, 1, 1, 1])
            narrow_decay, narrow_gate, beta = (_last(part, x.shape[1]) for part in rest)
            (decay,), (gate,) = project(narrow_decay, [w.f_b_proj]), project(narrow_gate, [w.g_b_proj])
        return Projected(*(part.unflatten(-1, (heads, -1)) for part in (q, k, v, decay, beta, gate)))

    def convolve(self, qkv: Sequence[Tensor], documents: Documents | None, keep: int | None = None) -> list[Tensor]:
        """The short convolution and SiLU. `keep` drops all but that many tokens at the end."""
        convolution, packing = kernels_for(qkv[0]).causal_conv1d, document_arguments(documents, qkv[0].device)
        outs = [
            convolution(part.flatten(2), taps, activation="silu", **packing)[0].view(part.shape)
            for part, taps in zip(qkv, self.weights.conv.squeeze(1).chunk(3), strict=True)
        ]
        return [_last(out, keep or out.shape[1]) for out in outs]

    def recur(
        self, qkv: Sequence[Tensor], gates: Projected, documents: Documents | None, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """The delta rule: its output, and its final state if `options` asks for that."""
        return (self.kernel or kernels_for(qkv[0]).chunk_kda)(
            *qkv,
            gates.decay,
            gates.beta.squeeze(-1).to(torch.promote_types(qkv[0].dtype, torch.float32)).sigmoid(),
            A_log=self.weights.A_log,
            dt_bias=self.weights.dt_bias,
            use_qk_l2norm_in_kernel=True,
            use_gate_in_kernel=True,
            safe_gate=self.safe_gate,
            lower_bound=self.lower_bound,
            **document_arguments(documents, qkv[0].device),
            **options,
        )

    def output(self, out: Tensor, gate: Tensor) -> Tensor:
        norm = kernels_for(out).rms_norm_gated
        normed = norm(out, gate, self.weights.norm, None, activation="sigmoid", eps=self.norm_eps)
        return project(normed.flatten(2), [self.weights.out_proj])[0]


def _last(tensor: Tensor, tokens: int) -> Tensor:
    return tensor if tensor.shape[1] == tokens else tensor[:, -tokens:]
