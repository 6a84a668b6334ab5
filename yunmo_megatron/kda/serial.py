"""FLA's `chunk_kda` with activations for only one segment at a time, however long the sequence is."""

from functools import partial
from itertools import pairwise
from typing import cast

import torch
from torch import Tensor

from yunmo_megatron.kda.arguments import document_bounds
from yunmo_megatron.kda.kernels import direct_gradients_for, document_arguments, kernels_for
from yunmo_megatron.kda.reference import refuse_unsupported
from yunmo_megatron.memory.scan import Piece, Replay, Tensors, serial_scan
from yunmo_megatron.sequence import Documents, Segment, plan_segments

DEFAULT_SEGMENT_TOKENS = 8192


@torch.compiler.disable
def serial_chunk_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    scale: float | None = None,
    initial_state: Tensor | None = None,
    output_final_state: bool = False,
    use_qk_l2norm_in_kernel: bool = False,
    use_gate_in_kernel: bool = False,
    use_beta_sigmoid_in_kernel: bool = False,
    allow_neg_eigval: bool = False,
    safe_gate: bool = False,
    lower_bound: float | None = None,
    disable_recompute: bool = False,
    return_intermediate_states: bool = False,
    state_v_first: bool = False,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
    *,
    A_log: Tensor | None = None,
    dt_bias: Tensor | None = None,
    transpose_state_layout: bool = False,
    segment_size: int = DEFAULT_SEGMENT_TOKENS,
    chunk_size: int = 64,
    allow_packed_documents: bool = True,
    official_forward_serial_backward: bool = True,
    **unsupported: object,
) -> tuple[Tensor, Tensor | None]:
    """A replacement for FLA's `chunk_kda` (arXiv:2510.26692) that works through the sequence in segments.

    The forward pass keeps its inputs and one fp32 state per segment. The backward pass recomputes the segments from
    those, last to first, and passes the state's gradient along. It runs the kernels that `chunk_kda` would.
    The arguments not listed here are as for `reference_chunk_kda`.

    Args:
        q: Queries, `[b, s, h, dk]`.
        k: Keys, `[b, s, h, dk]`.
        v: Values, `[b, s, hv, dv]`.
        g: The logarithm of the decay, `[b, s, hv, dk]` or `[b, s, hv]`.
        beta: The delta rule's step size, `[b, s, hv]`.
        disable_recompute: Must be False, unless `official_forward_serial_backward` is False.
        return_intermediate_states: Must be False.
        transpose_state_layout: Another name for `state_v_first`.
        segment_size: The most tokens in a segment; a multiple of `chunk_size`.
        chunk_size: Tokens in a chunk of FLA's kernels: 32 or 64.
        allow_packed_documents: If False, `cu_seqlens` with more than one document is refused.
        official_forward_serial_backward: If False, make one ordinary `chunk_kda` call, which keeps its activations.

    Returns:
        The output `[b, s, hv, dv]`, and the final states `[n, hv, dk, dv]`, or None if they were not asked for.
    """
    refuse_unsupported("serial_chunk_kda", {"return_intermediate_states": return_intermediate_states, **unsupported})
    if chunk_size not in (32, 64):
        raise ValueError(f"chunk_size must be 32 or 64, got {chunk_size!r}")
    if type(segment_size) is not int or segment_size <= 0 or segment_size % chunk_size:
        raise ValueError(f"segment_size must be a positive multiple of {chunk_size}, got {segment_size!r}")
    if disable_recompute and official_forward_serial_backward:
        raise ValueError("serial_chunk_kda cannot honour disable_recompute: its backward pass always recomputes")
    batch = len(q)
    bounds = document_bounds(q, cu_seqlens if cu_seqlens_cpu is None else cu_seqlens_cpu)
    if len(bounds) > 2 and not allow_packed_documents:
        raise ValueError(f"cu_seqlens holds {len(bounds) - 1} documents; pass allow_packed_documents=True")
    state_v_first = state_v_first or transpose_state_layout
    widths = (v.shape[-1], k.shape[-1]) if state_v_first else (k.shape[-1], v.shape[-1])
    state_shape = (batch * (len(bounds) - 1), v.shape[2], *widths)
    if initial_state is not None and initial_state.shape != state_shape:
        raise ValueError(f"initial_state must be {state_shape}, got {tuple(initial_state.shape)}")

    kernel = partial(
        kernels_for(q).chunk_kda,
        scale=scale,
        use_qk_l2norm_in_kernel=use_qk_l2norm_in_kernel,
        use_gate_in_kernel=use_gate_in_kernel,
        use_beta_sigmoid_in_kernel=use_beta_sigmoid_in_kernel,
        allow_neg_eigval=allow_neg_eigval,
        safe_gate=safe_gate,
        lower_bound=lower_bound,
        state_v_first=state_v_first,
        chunk_size=chunk_size,
    )
    if not official_forward_serial_backward:
        if cu_seqlens is None and cu_seqlens_cpu is not None:
            cu_seqlens = cu_seqlens_cpu.to(q.device)
        return kernel(
            *(q, k, v, g, beta),
            initial_state=initial_state,
            output_final_state=output_final_state,
            disable_recompute=disable_recompute,
            cu_seqlens=cu_seqlens,
            cu_seqlens_cpu=cu_seqlens_cpu,
            A_log=A_log,
            dt_bias=dt_bias,
        )

    documents = Documents(tuple(dict.fromkeys(bounds)))
    nonempty = [index for index, (start, stop) in enumerate(pairwise(bounds)) if stop > start]
    has_empty = len(nonempty) < len(bounds) - 1

    def step(segment: Segment, inputs: Tensors, carried: Tensors, weights: Tensors) -> tuple[Tensors, Tensors]:
        out, state = kernel(
            *inputs[:5],
            initial_state=carried[0] if segment.resumes else inputs[5],
            output_final_state=segment.pauses or output_final_state,
            disable_recompute=torch.is_grad_enabled(),  # gradients are on only during a recomputation
            A_log=weights[0],
            dt_bias=weights[1],
            **document_arguments(documents.window(segment.start, segment.stop), cast(Tensor, inputs[0]).device),
        )
        return (out, state)[: 1 + output_final_state], [state] if segment.pauses else []

    def gradients(segment: Segment, replay: Replay) -> Tensors:
        assert direct_gradients is not None
        inputs, carried, weights, doutputs, dcarried, destinations = replay
        *dinputs, dstate, dA_log, ddt_bias = direct_gradients(
            *inputs[:5],
            carried[0] if segment.resumes else inputs[5],
            *weights,
            dout=torch.zeros_like(cast(Tensor, inputs[2])) if doutputs[0] is None else doutputs[0],
            dfinal=dcarried[0] if segment.pauses else doutputs[1] if output_final_state else None,
            into=destinations[:5],
            **kernel.keywords,
            **document_arguments(documents.window(segment.start, segment.stop), cast(Tensor, inputs[0]).device),
        )
        if segment.resumes:
            return *dinputs, None, dA_log, ddt_bias, dstate
        return *dinputs, dstate, dA_log, ddt_bias

    pieces, direct_gradients = [], direct_gradients_for(q, k, v) if g.dim() == 4 else None
    for segment in plan_segments(documents.bounds, segment_size):
        rows = slice(None), segment.rows
        states = slice(batch * segment.documents.start, batch * segment.documents.stop)
        writes = [rows, None if segment.pauses else states][: 1 + output_final_state]
        reads = [rows] * 5 + [None if segment.resumes else states]
        pieces.append(
            Piece(reads, writes, partial(step, segment), partial(gradients, segment) if direct_gradients else None)
        )
    nonempty_states = initial_state[nonempty] if has_empty and initial_state is not None else initial_state
    shapes = [v.shape, (batch * len(documents), *state_shape[1:])][: 1 + output_final_state]
    out, *final = serial_scan(pieces, (q, k, v, g, beta, nonempty_states), (A_log, dt_bias), shapes)
    if final and has_empty:  # an empty document ends in the state that it began in
        unchanged = final[0].new_zeros(state_shape) if initial_state is None else initial_state
        return out, unchanged.index_copy(0, torch.tensor(nonempty, device=q.device), final[0])
    return out, final[0] if final else None
