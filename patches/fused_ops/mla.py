"""MLA's queries, keys and values from its projections' outputs, with one pass over each that has to move."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from yunmo_megatron import Changes, Settings
from yunmo_patches import MLA_MODULE

if TYPE_CHECKING:
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention
    from torch import Tensor

changes = Changes()


@changes.rewrite(
    f"{MLA_MODULE}:MLASelfAttention.get_query_key_value_tensors",
    "k_no_pe, value = torch.split(kv, [self.config.qk_head_dim, self.config.v_head_dim], dim=-1)",
    before="return mla_heads(self, q, kv, k_pos_emb, rotary_pos_emb, lambda t, of_keys: apply_rotary_pos_emb(t, "
    "rotary_pos_emb, config=self.config, cu_seqlens=cu_seqlens_kv if of_keys else cu_seqlens_q, mscale=mscale, "
    "cp_group=runtime_cp_group, mla_rotary_interleaved=True, max_seqlen=rope_freqs_max_seqlen))",
)
def mla_heads(
    settings: Settings,
    layer: MLASelfAttention,
    q: Tensor,
    kv: Tensor,
    shared_key: Tensor,
    table: Tensor,
    rotate: Callable[[Tensor, bool], Tensor],
) -> tuple[Tensor, Tensor, Tensor]:
    """Without rotary, the queries stay where the projection wrote them."""
    from yunmo_megatron.fused.channels import join, split

    if table.shape[-1]:
        plain, rotary = split(q, layer.config.qk_head_dim)
        q, shared_key = join(plain, rotate(rotary, False)), rotate(shared_key, True)
    own_key, value = split(kv, layer.config.qk_head_dim)
    return q.contiguous(), join(own_key, shared_key), value
