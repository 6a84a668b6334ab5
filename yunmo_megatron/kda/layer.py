"""A whole KDA layer as a function of its weights: projections, convolution, delta rule, gated norm and output.

Tensors are batch first. Given the weights of only some heads, as under tensor parallelism, the layer returns those
heads' partial output, which the caller sums over the ranks.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar, NamedTuple, cast

import torch
from torch import Tensor

from yunmo_megatron import fp8
from yunmo_megatron.kda.kernels import document_arguments, kernels_for
from yunmo_megatron.memory.linear import project
from yunmo_megatron.memory.scan import Piece, Tensors, serial_scan
from yunmo_megatron.sequence import Documents, Segment, plan_segments


class KdaWeights(NamedTuple):
    """The weights of a KDA layer with `h` heads of dimension `d`.

    The decay and the output gate come either from `in_proj`, or each from a low-rank pair of projections.
    """

    in_proj: Tensor
    """`[5 * h * d, hidden]` for q, k, v, the decay and the output gate; `[3 * h * d, hidden]` with low-rank pairs."""
    beta_proj: Tensor | None
    """`[h, hidden]`: gives beta, the delta rule's step size, before its sigmoid. None only for a `GdnLayer`."""
    conv: Tensor
    """`[3 * h * d, 1, kernel_size]`: the depthwise convolution of q, k and v."""
    A_log: Tensor
    """`[h]`: the logarithm of each head's decay rate."""
    dt_bias: Tensor
    """`[h * d]`: the bias of the decay."""
    norm: Tensor
    """`[d]`: the weight of the gated RMSNorm, which all heads share."""
    out_proj: Tensor
    """`[hidden, h * d]`."""
    f_a_proj: Tensor | None = None
    """The low-rank pairs: `f` for the decay and `g` for the output gate; `a` is `[r, hidden]`, `b` is `[h * d, r]`."""
    f_b_proj: Tensor | None = None
    g_a_proj: Tensor | None = None
    g_b_proj: Tensor | None = None


class Projected(NamedTuple):
    """The outputs of the input projections, before any activation. Each is `[b, s, h, d]`; `beta` is `[b, s, h, 1]`."""

    q: Tensor
    k: Tensor
    v: Tensor
    decay: Tensor
    beta: Tensor
    gate: Tensor


@dataclass(frozen=True, kw_only=True)
class KdaLayer:
    """A KDA layer that borrows its weights, so that it can compute any module that has them.

    Args:
        weights: The layer's weights.
        norm_eps: The epsilon of the gated RMSNorm.
        safe_gate: As for `reference_chunk_kda`.
        lower_bound: As for `reference_chunk_kda`.
        kernel: A replacement for FLA's `chunk_kda`, such as `serial_chunk_kda`.
        quantizer: If given, `in_proj` and `out_proj` multiply in FP8. Beta's and the low-rank projections never do.
    """

    weights: KdaWeights
    norm_eps: float
    safe_gate: bool = False
    lower_bound: float | None = None
    kernel: Callable[..., Any] | None = None
    quantizer: fp8.Quantizer | None = None
    gate_activation: ClassVar[str] = "sigmoid"

    @property
    def lookback(self) -> int:
        """The number of earlier tokens that the convolution reads."""
        return self.weights.conv.shape[-1] - 1

    def __call__(self, x: Tensor, documents: Documents | None = None) -> Tensor:
        """The output for `x`, both `[b, s, hidden]`. The state and the convolution restart at each of `documents`."""
        parts = self.project(x)
        return self.output(self.recur(self.convolve(parts[:3], documents), parts, documents)[0], parts.gate)

    def by_segments(self, x: Tensor, segment_tokens: int, documents: Documents | None = None) -> Tensor:
        """The same result as a plain call, with activations for only one segment at a time.

        Args:
            x: `[b, s, hidden]`.
            segment_tokens: The most tokens in a segment. The backward pass recomputes each segment.
            documents: The packed documents, if any.
        """
        whole = documents or Documents((0, x.shape[1]))

        def step(segment: Segment, inputs: Tensors, carried: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
            layer = replace(self, weights=KdaWeights(*cast("Sequence[Tensor]", weights)))
            out, next_carried = layer.one_segment(cast(Tensor, inputs[0]), whole, segment, carried)
            return [out], next_carried

        pieces = []
        for segment in plan_segments(whole.bounds, segment_tokens):
            rows = slice(None), segment.rows
            pieces.append(Piece([rows], [rows], partial(step, segment)))
        return serial_scan(pieces, [x], self.weights, [x.shape])[0]

    def one_segment(self, x: Tensor, whole: Documents, segment: Segment, carried: Tensors) -> tuple[Tensor, Tensors]:
        """Run the layer on one segment of a longer sequence.

        Args:
            x: `[b, segment tokens, hidden]`: the segment's input.
            whole: The documents of the whole sequence.
            segment: Where `x` lies in that sequence.
            carried: What the previous segment returned. It is read only if `segment.resumes`.

        Returns:
            The output, shaped like `x`, and the next segment's `carried`. If `segment.pauses`, that is the state
            `[b, h, d, d]` and the last inputs `[b, lookback, hidden]`; otherwise it is empty.
        """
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
            disable_recompute=torch.is_grad_enabled(),  # gradients are on only during a recomputation
        )
        next_carried = [state, x[:, x.shape[1] - self.lookback :].clone()] if segment.pauses else []
        return self.output(out, parts.gate), next_carried

    def project(self, x: Tensor, earlier: Tensor | None = None) -> Projected:
        """Apply the input projections.

        Args:
            x: `[b, s, hidden]`.
            earlier: `[b, lookback, hidden]`: the inputs before `x`, for the convolution. If given, q, k and v include
                these tokens, and so are longer than the other results.
        """
        w, heads = self.weights, len(self.weights.A_log)
        assert w.beta_proj is not None
        extended = x if earlier is None else torch.cat([earlier, x], dim=1)
        if w.f_a_proj is None or w.f_b_proj is None or w.g_a_proj is None or w.g_b_proj is None:
            q, k, v, *rest = self._project(extended, w.in_proj, 5, w.beta_proj)
            decay, gate, beta = (last_tokens(part, x.shape[1]) for part in rest)
        else:
            q, k, v, *rest = self._project(extended, w.in_proj, 3, w.f_a_proj, w.g_a_proj, w.beta_proj)
            low_rank_decay, low_rank_gate, beta = (last_tokens(part, x.shape[1]) for part in rest)
            (decay,), (gate,) = project(low_rank_decay, [w.f_b_proj]), project(low_rank_gate, [w.g_b_proj])
        return Projected(*(part.unflatten(-1, (heads, -1)) for part in (q, k, v, decay, beta, gate)))

    def convolve(self, qkv: Sequence[Tensor], documents: Documents | None, keep: int | None = None) -> list[Tensor]:
        """Apply the short causal convolution and SiLU.

        Args:
            qkv: q, k and v from `project`, each `[b, s, h, d]`. The results have the same layout.
            documents: The packed documents of these `s` tokens. The convolution does not cross their boundaries.
            keep: Return only the last `keep` tokens, which drops those that `project` added from `earlier`.
        """
        convolution, packing = kernels_for(qkv[0]).causal_conv1d, document_arguments(documents, qkv[0].device)
        outs = [
            convolution(part.flatten(2), taps, activation="silu", **packing)[0].view(part.shape)
            for part, taps in zip(qkv, self.weights.conv.squeeze(1).split(channels_of(qkv)), strict=True)
        ]
        return [last_tokens(out, keep or out.shape[1]) for out in outs]

    def recur(
        self, qkv: Sequence[Tensor], gates: Projected, documents: Documents | None, **options: object
    ) -> tuple[Tensor, Tensor]:
        """Run the delta rule, and return its output `[b, s, h, dv]` and its final state, if that is asked for.

        Args:
            qkv: q, k and v from `convolve`.
            gates: Supplies `decay` and `beta`.
            documents: The packed documents. The state restarts at each.
            **options: Further arguments of `chunk_kda`, such as `initial_state` and `output_final_state`.
        """
        return (self.kernel or kernels_for(qkv[0]).chunk_kda)(
            *qkv,
            beta=gates.beta.squeeze(-1).to(torch.promote_types(qkv[0].dtype, torch.float32)).sigmoid(),
            use_qk_l2norm_in_kernel=True,
            **self.decay_arguments(gates.decay),
            **document_arguments(documents, qkv[0].device),
            **options,
        )

    def decay_arguments(self, decay: Tensor) -> dict[str, object]:
        """The arguments of `chunk_kda` that give the log decay, from `Projected.decay`."""
        return {
            "g": decay,
            "A_log": self.weights.A_log,
            "dt_bias": self.weights.dt_bias,
            "use_gate_in_kernel": True,
            "safe_gate": self.safe_gate,
            "lower_bound": self.lower_bound,
        }

    def output(self, out: Tensor, gate: Tensor) -> Tensor:
        """Apply the gated RMSNorm and output projection: `out` and `gate`, `[b, s, h, d]`, give `[b, s, hidden]`."""
        norm = kernels_for(out).rms_norm_gated
        normed = norm(out, gate, self.weights.norm, None, activation=self.gate_activation, eps=self.norm_eps)
        return self._project(normed.flatten(2), self.weights.out_proj, 1)[0]

    def _project(self, x: Tensor, large: Tensor, parts: int, *small: Tensor) -> tuple[Tensor, ...]:
        """The `parts` of the large weight's output, then the output of each small one."""
        if self.quantizer is None:
            return project(x, [large, *small], [parts, *[1] * len(small)])
        return fp8.linear(x, large, self.quantizer, parts=parts, exclusive=True) + (project(x, small) if small else ())


def channels_of(parts: Sequence[Tensor]) -> list[int]:
    """`h * d` for each of `parts`, `[b, s, h, d]`."""
    return [part.shape[2] * part.shape[3] for part in parts]


def last_tokens(tensor: Tensor, tokens: int) -> Tensor:
    return tensor if tensor.shape[1] == tokens else tensor[:, -tokens:]
