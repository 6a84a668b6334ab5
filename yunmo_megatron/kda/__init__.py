"""Kimi Delta Attention (arXiv:2510.26692), one segment at a time or split over ranks. Plain PyTorch and FLA."""

from yunmo_megatron.kda.reference import reference_chunk_kda
from yunmo_megatron.kda.runtime import configure_kda_mixer_runtime
from yunmo_megatron.kda.serial import serial_chunk_kda

__all__ = ["configure_kda_mixer_runtime", "reference_chunk_kda", "serial_chunk_kda"]
