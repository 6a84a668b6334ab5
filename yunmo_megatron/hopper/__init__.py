"""Kernels for Hopper cards, written in Triton's Gluon dialect.

A training step holds such a card at its power limit, so a pass over memory is never free, even beside other work.
These kernels do away with passes that cuBLAS and cuDNN cannot. Each has a portable counterpart, for all other cases.
"""

import functools
from importlib import metadata

import torch


@functools.cache
def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """Why the kernels here cannot take such tensors, if so. Ask before importing them."""
    if device.type != "cuda" or torch.version.hip or torch.cuda.get_device_capability(device) != (9, 0):
        return "not a Hopper card"
    if dtype != torch.bfloat16:
        return "not bf16"
    # Gluon is experimental, and these kernels rely on where the compiler puts its barriers.
    return None if metadata.version("triton").startswith("3.6.") else "not Triton 3.6"
