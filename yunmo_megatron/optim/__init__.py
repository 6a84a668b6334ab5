"""MuonClip (the Kimi K2 report, arXiv:2507.20534) and its sharded Newton-Schulz iteration. Plain PyTorch."""

from yunmo_megatron.optim.huggingface import muonclip_for_model
from yunmo_megatron.optim.iteration import newton_schulz
from yunmo_megatron.optim.muonclip import MuonClip

__all__ = ["MuonClip", "muonclip_for_model", "newton_schulz"]
