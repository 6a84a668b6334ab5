"""The gradients of one `chunk_kda` call, computed from its inputs by calling FLA's kernels directly.

Recomputing through `chunk_kda` would also produce an unused output, and would keep every intermediate tensor to the
end. Here each is freed after its last use, which leaves room for longer segments, and so for fewer kernel launches.
"""

from collections.abc import Sequence
from typing import Any

import torch
import triton
from fla.modules.norm.l2norm import l2norm_bwd_kernel, l2norm_fwd
from fla.ops.common.chunk_delta_h import chunk_gated_delta_rule_fwd_h
from fla.ops.common.gate import chunk_gate_cumsum_bwd, chunk_gate_cumsum_fwd, fused_beta_sigmoid, fused_beta_sigmoid_bwd
from fla.ops.kda.chunk_bwd_h import chunk_kda_bwd_dhu_dv
from fla.ops.kda.chunk_bwd_intra import chunk_kda_bwd_intra
from fla.ops.kda.chunk_bwd_wy import chunk_kda_bwd_wy_dqkg
from fla.ops.kda.chunk_fwd_intra import chunk_kda_fwd_intra
from fla.ops.utils.constant import RCP_LN2
from fla.ops.utils.index import prepare_chunk_indices
from fla.utils import IS_TF32_SUPPORTED, input_guard
from torch import Tensor


def supports(q: Tensor, k: Tensor, v: Tensor) -> bool:
    """Whether `chunk_kda_gradients` can take `q` and `k`, `[b, s, h, dk]`, and `v`, `[b, s, hv, dv]`, on this GPU."""
    sixteen_bits = q.dtype == k.dtype == v.dtype and q.element_size() == 2
    return IS_TF32_SUPPORTED and sixteen_bits and k.shape[3] <= 128 and k.shape[2] == v.shape[2]


@input_guard
def chunk_kda_gradients(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    state: Tensor | None,
    A_log: Tensor | None,
    dt_bias: Tensor | None,
    *,
    dout: Tensor,
    dfinal: Tensor | None,
    into: Sequence[Tensor | None],
    scale: float | None,
    use_qk_l2norm_in_kernel: bool,
    use_gate_in_kernel: bool,
    use_beta_sigmoid_in_kernel: bool,
    allow_neg_eigval: bool,
    safe_gate: bool,
    lower_bound: float | None,
    state_v_first: bool,
    chunk_size: int,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_cpu: Tensor | None = None,
) -> list[Tensor | None]:
    """The gradients of the eight positional arguments, in their order.

    The arguments not listed here are as for `reference_chunk_kda`; `chunk_kda` has checked them in the forward pass.

    Args:
        state: The initial state, `[n, hv, dk, dv]`, or None.
        dout: The gradient of the output, `[b, s, hv, dv]`.
        dfinal: The gradient of the final state, shaped like a state, or None.
        into: Buffers, or None for any, in which the first gradients may be written and returned.
    """
    scale = k.shape[3] ** -0.5 if scale is None else scale
    chunks: dict[str, Any] = {"chunk_size": chunk_size, "cu_seqlens": cu_seqlens}
    layout = {"state_v_first": state_v_first}
    if cu_seqlens is not None:
        chunks["chunk_indices"] = prepare_chunk_indices(cu_seqlens, chunk_size, cu_seqlens_cpu)
    gate: dict[str, Any] = {"g": g, "lower_bound": lower_bound, "use_gate": use_gate_in_kernel}
    gate |= {"A_log": A_log, "dt_bias": dt_bias}

    if use_qk_l2norm_in_kernel:
        (q, q_rstd), (k, k_rstd) = l2norm_fwd(q), l2norm_fwd(k)
    raw_beta, beta_limit = beta, 2.0 if allow_neg_eigval else 1.0
    if use_beta_sigmoid_in_kernel:
        beta = fused_beta_sigmoid(raw_beta, beta_limit)
    decay = chunk_gate_cumsum_fwd(scale=RCP_LN2, **gate, **chunks)
    w, u, qg, kg, Aqk, Akk = chunk_kda_fwd_intra(
        q=q, k=k, v=v, gk=decay, beta=beta, scale=scale, safe_gate=safe_gate, disable_recompute=True, **chunks
    )

    h, v_new, _ = chunk_gated_delta_rule_fwd_h(k=kg, w=w, u=u, gk=decay, initial_state=state, **layout, **chunks)
    dh, dstate, dv = chunk_kda_bwd_dhu_dv(
        q=qg, k=kg, w=w, Aqk=Aqk, gk=decay, do=dout, scale=scale, h0=state, dht=dfinal, **layout, **chunks
    )
    del w, u, qg, kg

    dAqk = torch.empty_like(Aqk, dtype=torch.float32)
    shared: dict[str, Any] = {"q": q, "k": k, "g": decay, "beta": beta, "dAqk": dAqk}
    dq, dk, dv, dbeta, dg, dAkk = chunk_kda_bwd_wy_dqkg(
        v=v, v_new=v_new, A=Akk, h=h, do=dout, dh=dh, dv=dv, scale=scale, **shared, **layout, **chunks
    )
    del h, v_new, dh
    dq, dk, dbeta, dg = chunk_kda_bwd_intra(
        dAkk=dAkk, dq=dq, dk=dk, db=dbeta, dg=dg, safe_gate=safe_gate, **shared, **chunks
    )
    if use_qk_l2norm_in_kernel:
        dq, dk = _l2norm_gradient(q, q_rstd, dq, into[0]), _l2norm_gradient(k, k_rstd, dk, into[1])
    if use_beta_sigmoid_in_kernel:
        dbeta = fused_beta_sigmoid_bwd(raw_beta, dbeta, beta_limit)
    dg, dA_log, ddt_bias = chunk_gate_cumsum_bwd(dg=dg, **gate, **chunks)
    return [dq, dk, dv, dg, dbeta, dstate, dA_log, ddt_bias]


def _l2norm_gradient(unit: Tensor, rstd: Tensor, dunit: Tensor, into: Tensor | None) -> Tensor:
    """FLA's `l2norm_bwd`, but writing to `into` where possible, which saves a copy."""
    out = into if into is not None and into.is_contiguous() else torch.empty_like(unit)
    rows, width = rstd.numel(), unit.shape[-1]
    l2norm_bwd_kernel[lambda meta: (triton.cdiv(rows, meta["BT"]),)](
        y=unit, rstd=rstd, dy=dunit, dx=out, eps=1e-6, T=rows, D=width, BD=triton.next_power_of_2(width)
    )
    return out
