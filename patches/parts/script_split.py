"""Finding out how a user's script has split its packed input among the context-parallel ranks.

`cu_seqlens` looks the same whether the whole sample was cut into zigzag chunks, as Megatron's `pretrain_gpt.py` does
with `--dataloader-inter-document-masking`, or each document, as it does for fine-tuning.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal

from yunmo_megatron import Changes, ConfigError, Settings

if TYPE_CHECKING:
    from megatron.core.packed_seq_params import PackedSeqParams

    from yunmo_megatron.sequence import Documents

changes = Changes()
_NAME = "follow_the_scripts_split"
_CUT = "megatron.core.utils:_get_batch_on_this_cp_rank_per"


@dataclass
class _Seen:
    split: Literal["sample", "document"] | None = None
    """Known from Megatron's own functions for the cut, or from a document that cannot be cut by itself."""
    guessed: bool = False
    """Whether a batch has been taken as split by document with nothing to show it."""


@changes.before(f"{_CUT}_sequence_balancing", "batch", proof=False, name=_NAME)
def note_a_cut_by_sample(arguments: dict[str, Any], settings: Settings) -> None:
    if arguments["batch"].get("cu_seqlens") is not None:
        settings.store(_Seen).split = "sample"


@changes.before(f"{_CUT}_document_balancing", proof=False, name=_NAME)
def note_a_cut_by_document(arguments: dict[str, Any], settings: Settings) -> None:
    settings.store(_Seen).split = "document"


@changes.before("megatron.core.models.gpt.gpt_model:GPTModel.forward", "packed_seq_params", proof=False, name=_NAME)
@changes.before(
    "megatron.core.models.hybrid.hybrid_model:HybridModel.forward", "packed_seq_params", proof=False, name=_NAME
)
def mark_a_sample_that_was_cut_whole(arguments: dict[str, Any], settings: Settings) -> None:
    from yunmo_patches.mcore.packing import cut_whole, documents_of

    packed, config = arguments["packed_seq_params"], arguments["self"].config
    if config.context_parallel_size == 1 or packed is None or packed.local_cp_size is not None:
        return
    documents = documents_of(packed)
    if not documents or documents.zigzag == "sample":
        return
    if _split(settings, packed, documents, config.context_parallel_size) == "document":
        return
    if config.mtp_num_layers:
        raise ConfigError(
            "Multi-token prediction on a packed sample that is cut whole needs --context-parallel-size 1."
        )
    arguments["packed_seq_params"] = cut_whole(packed, documents)


def _split(settings: Settings, packed: PackedSeqParams, documents: Documents, ranks: int) -> str:
    seen, chosen = settings.store(_Seen), settings.options["script_split"]
    divisible = all(length % (2 * ranks) == 0 for length in documents.lengths)
    if chosen == "auto":
        args = settings.run.args if settings.run else None
        masking = args is not None and args.dataloader_inter_document_masking and not args.sft
        if packed.cu_seqlens_q_padded is not None and divisible and not seen.split:
            return "document"  # that is what the padding is for
        if not seen.split and (masking or not divisible):
            if seen.guessed:
                raise ConfigError(
                    "This batch shows that the script cuts packed samples whole, and earlier ones were taken as cut by "
                    "document, so those steps were wrong. Start again with --set ulysses.script_split=sample."
                )
            seen.split = "sample"
        chosen, seen.guessed = seen.split or "document", seen.guessed or (not seen.split and len(documents) > 1)
    if chosen == "document" and not divisible:
        raise ConfigError(
            f"To cut each document among {ranks} ranks, its length must be a multiple of {2 * ranks}. Pad the "
            "documents; or, if the script cuts the whole sample, add --set ulysses.script_split=sample."
        )
    settings.note(f"the script cuts packed input by {chosen}")
    return chosen
