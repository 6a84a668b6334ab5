"""Rotary embeddings in one kernel, which can also split the fused projection into Q, K and V."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import ATTENTION

if TYPE_CHECKING:
    from megatron.core.inference.contexts import BaseInferenceContext
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.attention import Attention
    from torch import Tensor

changes = Changes()
changes.uses("megatron.core.transformer.attention:SelfAttention._has_qk_norm")
_SPLITTING = "rotary_while_splitting"


def _switched_off(settings: Settings) -> bool:
    return settings.run is not None and "no-rope-fusion" in settings.run.flags


@changes.wrap("megatron.core.models.common.embeddings.rope_utils:_apply_rotary_pos_emb_bshd", proof=False)
def rotary_kernel(
    original: Callable[..., Tensor], settings: Settings, t: Tensor, freqs: Tensor, *args: object, **kwargs: Any
) -> Tensor:
    from yunmo_megatron.fused.rotary import rotate

    others = [value for name, value in kwargs.items() if name != "mscale"]
    plain = not (args or any(others)) and t.is_cuda and t.dim() == 4 and freqs.shape[:3] == (len(t), 1, 1)
    if not plain or _switched_off(settings):
        settings.mark_idle(
            "rotary_kernel", "--no-rope-fusion" if plain else "interleaved, inverse or multimodal rotary"
        )
        return original(t, freqs, *args, **kwargs)
    settings.mark_fired("rotary_kernel")
    return rotate(t, freqs.flatten(1), kwargs.get("mscale", 1.0))


# These two rewrites use the branch that Megatron has for Transformer Engine's fused QKV rotary.
@changes.rewrite(
    f"{ATTENTION}.forward_pre_attn_and_core_attn",
    "qkv_linear_manager = off_interface(self.offload_qkv_linear, hidden_states, 'qkv_linear')",
    before="split_qkv &= not rotates_while_splitting(self, rotary_pos_emb, inference_context, packed_seq_params)",
    proof=False,
    name=_SPLITTING,
)
def rotates_while_splitting(
    settings: Settings,
    layer: Attention,
    tables: tuple[Tensor | None, Tensor | None] | None,
    inference: BaseInferenceContext | None,
    packing: PackedSeqParams | None,
) -> bool:
    from yunmo_patches.mcore.attention.rotary import has_plain_rotary

    fixed_length = all("variable-lengths" not in other.patch.provides for other in settings.in_force)
    plain_call = inference is None and packing is None and fixed_length and not _switched_off(settings)
    return plain_call and has_plain_rotary(layer, tables)


@changes.rewrite(
    f"{ATTENTION}.forward_pre_attn_and_core_attn",
    "apply_fused_qkv_rotary_pos_emb(mixed_qkv, q_pos_emb, k_pos_emb, qkv_split_arg_list)",
    becomes="apply_fused_qkv_rotary_pos_emb(mixed_qkv, q_pos_emb, k_pos_emb, qkv_split_arg_list) "
    "if self.config.fused_single_qkv_rope else split_qkv_and_rotate(self, mixed_qkv, q_pos_emb)",
    name=_SPLITTING,
)
def split_qkv_and_rotate(settings: Settings, layer: Attention, mixed: Tensor, table: Tensor) -> tuple[Tensor, ...]:
    from yunmo_megatron.fused.rotary import split_and_rotate

    width, scale = layer.hidden_size_per_attention_head, layer._yarn_concentration_factor
    return split_and_rotate(mixed, table.flatten(1), width, scale)
