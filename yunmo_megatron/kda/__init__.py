"""Kimi Delta Attention (KDA, arXiv:2510.26692), one segment at a time or under context parallelism.

KDA is a linear attention: each head updates a fixed-size state, token by token, with a gated delta rule. The GPU
kernels are our own on Hopper (`chunks`), and flash-linear-attention's (FLA) elsewhere. Tensors have FLA's batch-first
layout `[b, s, h, d]`: batch, tokens, heads and head dimension. Gated DeltaNet (`gdn`) is the same rule with one decay
for each head, and shares this code.
"""

from yunmo_megatron.kda.kernels import chunk_kda
from yunmo_megatron.kda.reference import reference_chunk_kda
from yunmo_megatron.kda.runtime import configure_kda_mixer_runtime
from yunmo_megatron.kda.serial import serial_chunk_kda

__all__ = ["chunk_kda", "configure_kda_mixer_runtime", "reference_chunk_kda", "serial_chunk_kda"]
