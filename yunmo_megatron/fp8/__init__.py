"""Linear layers, SwiGLU blocks and experts whose three matrix products run in FP8, with no Transformer Engine.

Every scale is a power of two, and a function of the tensor that it scales and of nothing else. So there is no history
to save or to rewind: a recomputation, or a run that resumes, rounds exactly as the first one did.

- `quantizer`: the recipe, and what is kept between calls.
- `linear`, `swiglu`, `routed`, `output_layer`: the operations.
- `operands`, `rows`, `sources`: what is quantized, and into what. `exchange`: tensor-parallel communication.
- `reference` is plain PyTorch, for the CPU and as the oracle of `gpu`, which launches the two files of kernels.
- `cublas`: two products that PyTorch does not offer.
"""

from yunmo_megatron.fp8.exchange import Exchange
from yunmo_megatron.fp8.linear import linear
from yunmo_megatron.fp8.quantizer import Quantizer, Recipe, obstacle
from yunmo_megatron.fp8.swiglu import swiglu_block, swiglu_experts

__all__ = ["Exchange", "Quantizer", "Recipe", "linear", "obstacle", "swiglu_block", "swiglu_experts"]
