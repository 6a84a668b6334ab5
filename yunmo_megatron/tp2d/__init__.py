"""Two-dimensional tensor parallelism in plain PyTorch: linear layers, norms and their collectives.

`x * y` ranks share a sequence of S tokens, and rank `j * x + i` is at place i along X and j along Y. A tensor with
c channels has one of three layouts:

- **outer**, `[S / x, b, c / y]`: the residual stream and its norms.
- **inner**, `[S / y, b, c / x]`: between a block's two linear layers. A rank's tokens are shard j of a zigzag over Y,
  so attention treats Y as context parallelism.
- **whole tokens**, `[S / (x * y), b, c]`: Megatron's sequence parallelism, in which tensors enter and leave.
"""

from yunmo_megatron.tp2d.blocks import Block
from yunmo_megatron.tp2d.exchange import join_channels, split_channels
from yunmo_megatron.tp2d.grid import Grid
from yunmo_megatron.tp2d.linear import down_projection, inward_linear, outward_linear
from yunmo_megatron.tp2d.norm import layer_norm, rms_norm

__all__ = [
    "Block",
    "Grid",
    "down_projection",
    "inward_linear",
    "join_channels",
    "layer_norm",
    "outward_linear",
    "rms_norm",
    "split_channels",
]
