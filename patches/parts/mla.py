"""MLA as a recipe's `model` section describes it, on the fused core attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import APPLY_ROTARY, MLA, MLA_MODULE, VALIDATE_ARGS

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.transformer.multi_latent_attention import MLASelfAttention
    from torch import Tensor

changes = Changes()
_GEOMETRY = "mla_geometry"


@changes.before(VALIDATE_ARGS, "args", proof=False, name=_GEOMETRY)
def unfuse_absent_rotary(arguments: dict[str, Any], settings: Settings) -> None:
    if not settings.model.mla_rotary and settings.run and "+" in settings.run.geometry.symbols:
        arguments["args"].apply_rope_fusion = False


@changes.before(f"{MLA}.__init__", "config", proof=False, name=_GEOMETRY)
def set_yarn_betas(arguments: dict[str, Any], settings: Settings) -> None:
    """At its default, a key leaves a script's own config as it is."""
    for field in ("beta_fast", "beta_slow"):
        if (value := getattr(settings.model, f"mla_yarn_{field}")) is not None:
            setattr(arguments["config"], field, value)


@changes.after(f"{MLA_MODULE}:MLASelfAttention.__init__", name=_GEOMETRY)
def apply_model_section(mla: MLASelfAttention, settings: Settings) -> None:
    from yunmo_patches.mcore.attention.mla import drop_rotary, normalize_latents

    skipped = mla.config.no_rope_freq and mla.config.no_rope_freq[mla.layer_number - 1]
    if skipped or not settings.model.mla_rotary:
        drop_rotary(mla)
    if settings.model.mla_latent_norm_eps is not None:
        normalize_latents(mla, settings.model.mla_latent_norm_eps)


@changes.wrap(APPLY_ROTARY, proof=False, name=_GEOMETRY)
def skip_empty_rotary_table(
    original: Callable[..., Tensor], settings: Settings, t: Tensor, freqs: Tensor, *args: object, **kwargs: object
) -> Tensor:
    return original(t, freqs, *args, **kwargs) if freqs.shape[-1] else t


@changes.wrap(f"{MLA_MODULE}:_prepare_mla_core_attention_value", proof=False)
def leave_packed_values_unpadded(
    original: Callable[..., Any],
    settings: Settings,
    parallel_attention: MLASelfAttention,
    query: Tensor,
    value: Tensor,
    packed_seq_params: PackedSeqParams | None,
) -> Any:
    """Stock pads packed values to the width of the queries, which our core attention does not need."""
    from yunmo_patches.mcore.attention.core import CoreAttention

    ours = isinstance(parallel_attention.core_attention, CoreAttention)
    return original(parallel_attention, query, value, None if ours else packed_seq_params)
