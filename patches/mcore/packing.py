"""Reading document edges from Megatron's `PackedSeqParams`."""

import copy
from dataclasses import replace

from megatron.core.packed_seq_params import PackedSeqParams

from yunmo_megatron import ConfigError
from yunmo_megatron.sequence import Documents


def documents_of(packed: PackedSeqParams | None) -> Documents | None:
    """The documents of a packed batch; None for any other.

    Padding at a document's end counts as part of it: it comes last, so no real token can see it.
    """
    if packed is None or packed.qkv_format != "thd":
        return None
    if packed.local_cp_size is not None:
        raise ConfigError("Dynamic context parallelism needs Transformer Engine's attention.")
    padded = packed.cu_seqlens_q_padded
    return Documents.of(packed.cu_seqlens_q if padded is None else padded)


def cut_whole(packed: PackedSeqParams, documents: Documents) -> PackedSeqParams:
    """A copy of `packed`, whose `documents` say that the whole sample is cut into zigzag chunks."""
    packed, edges = copy.copy(packed), replace(documents, zigzag="sample").tagged(packed.cu_seqlens_q.device)
    packed.cu_seqlens_q = packed.cu_seqlens_kv = edges
    packed.cu_seqlens_q_padded = packed.cu_seqlens_kv_padded = None
    return packed
