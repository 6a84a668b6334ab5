"""Ways to get the same gradients with less activation memory: chunking, recomputation, offload and a fused loss."""

from yunmo_megatron.memory.checkpoint import checkpoint, is_recomputing
from yunmo_megatron.memory.chunked import chunked_forward
from yunmo_megatron.memory.cross_entropy import linear_cross_entropy
from yunmo_megatron.memory.offload import HostOffload

__all__ = ["HostOffload", "checkpoint", "chunked_forward", "is_recomputing", "linear_cross_entropy"]
