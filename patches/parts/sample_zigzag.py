"""Packed documents under context parallelism, as `yunmo train` splits them among the ranks.

Megatron assumes that each document is cut into zigzag chunks by itself, which needs every length padded. `train` cuts
the whole sample. These changes make Megatron's rotary embedding and its own KDA exchange follow that.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Changes, Settings
from yunmo_patches import APPLY_ROTARY

if TYPE_CHECKING:
    from megatron.core.transformer import TransformerConfig
    from torch import Tensor

changes = Changes()
_COMMON = "megatron.core.ssm.gated_delta_net.common"
_EXCHANGE = "exchange_packed_samples_whole"


@changes.wrap(APPLY_ROTARY, proof=False)
def rotate_by_explicit_positions(
    original: Callable[..., Tensor],
    settings: Settings,
    t: Tensor,
    freqs: Tensor,
    config: TransformerConfig,
    cu_seqlens: Tensor | None = None,
    *args: object,
    **kwargs: Any,
) -> Tensor:
    from yunmo_megatron.sequence import Documents
    from yunmo_patches.mcore.attention.rotary import rows_for_sample_shard

    if cu_seqlens is None or config.context_parallel_size == 1 or not freqs.shape[-1]:
        return original(t, freqs, config, cu_seqlens, *args, **kwargs)
    if (documents := Documents.of(cu_seqlens)).zigzag == "document":
        return original(t, freqs, config, cu_seqlens, *args, **kwargs)
    rows = rows_for_sample_shard(freqs, documents, kwargs["cp_group"])
    return original(t.unsqueeze(1), rows, config, None, *args, **kwargs).squeeze(1)


@changes.before(f"{_COMMON}:a2a_cp_to_hp", "packed_seq_params", proof=False, name=_EXCHANGE)
@changes.before(f"{_COMMON}:a2a_hp_to_cp", "packed_seq_params", proof=False, name=_EXCHANGE)
def exchange_as_if_unpacked(arguments: dict[str, Any], settings: Settings) -> None:
    """The convolution and the delta rule get the documents by another argument."""
    from yunmo_patches.mcore.packing import documents_of

    if (documents := documents_of(arguments["packed_seq_params"])) and documents.zigzag == "sample":
        arguments["packed_seq_params"] = None


@changes.before(f"{_COMMON}:_GDNBase._resolve_cu_seqlens", "cu_seqlens_actual", "cp_size", proof=False, name=_EXCHANGE)
def allow_any_document_length(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_megatron.sequence import Documents

    if Documents.of(arguments["cu_seqlens_actual"]).zigzag == "sample":
        arguments["cp_size"] = 1
