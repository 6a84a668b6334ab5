"""What running FLA's KDA kernels on one segment at a time needs of FLA."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings

if TYPE_CHECKING:
    from torch import Tensor

changes = Changes()
# The parts of FLA from which a segment's gradients are put together.
changes.uses("fla.modules.norm.l2norm:l2norm_bwd_kernel")
changes.uses("fla.ops.common.gate:chunk_gate_cumsum_fwd", "scale", "use_gate", "lower_bound")
changes.uses("fla.ops.common.gate:chunk_gate_cumsum_bwd", "use_gate", "lower_bound")
changes.uses("fla.ops.common.chunk_delta_h:chunk_gated_delta_rule_fwd_h", "gk", "state_v_first")
changes.uses("fla.ops.kda.chunk_fwd_intra:chunk_kda_fwd_intra", "gk", "safe_gate", "disable_recompute")
changes.uses("fla.ops.kda.chunk_bwd_h:chunk_kda_bwd_dhu_dv", "Aqk", "h0", "dht", "state_v_first")
changes.uses("fla.ops.kda.chunk_bwd_wy:chunk_kda_bwd_wy_dqkg", "dAqk", "state_v_first")
changes.uses("fla.ops.kda.chunk_bwd_intra:chunk_kda_bwd_intra", "dAqk", "dAkk", "safe_gate")


@changes.wrap("fla.ops.utils.index:prepare_chunk_indices", proof=False)
def upload_indices_without_waiting(
    original: Callable[..., Tensor],
    settings: Settings,
    cu_seqlens: Tensor,
    chunk_size: int,
    cu_seqlens_cpu: Tensor | None = None,
) -> Tensor:
    """FLA's own copy waits for the GPU. Its cache of a few entries hides that for one batch, but not for segments."""
    from yunmo_megatron.sequence.documents import upload

    if cu_seqlens_cpu is None or cu_seqlens_cpu.is_cuda or not cu_seqlens.is_cuda:
        return original(cu_seqlens, chunk_size, cu_seqlens_cpu=cu_seqlens_cpu)
    return upload(original(cu_seqlens_cpu, chunk_size).to(cu_seqlens.dtype), cu_seqlens.device)
