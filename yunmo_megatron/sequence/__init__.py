"""The ways to divide a sequence: into packed documents, into segments, and over context-parallel ranks."""

from yunmo_megatron.sequence.documents import Documents
from yunmo_megatron.sequence.exchange import gather_sequence, scatter_sequence
from yunmo_megatron.sequence.segments import Segment, plan_segments
from yunmo_megatron.sequence.zigzag import zigzag_chunks, zigzag_shard

__all__ = [
    "Documents",
    "Segment",
    "gather_sequence",
    "plan_segments",
    "scatter_sequence",
    "zigzag_chunks",
    "zigzag_shard",
]
