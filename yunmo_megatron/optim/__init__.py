"""The MuonClip optimizer (Kimi K2, arXiv:2507.20534) and its Newton-Schulz iteration. Independent of Megatron."""

from yunmo_megatron.optim.families import register_weight
from yunmo_megatron.optim.huggingface import muonclip_factory, muonclip_for_model
from yunmo_megatron.optim.iteration import newton_schulz
from yunmo_megatron.optim.matrices import Matrices, Section
from yunmo_megatron.optim.muonclip import MuonClip

__all__ = [
    "Matrices",
    "MuonClip",
    "Section",
    "muonclip_factory",
    "muonclip_for_model",
    "newton_schulz",
    "register_weight",
]
