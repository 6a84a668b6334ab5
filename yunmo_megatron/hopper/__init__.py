"""bf16 kernels for Hopper GPUs (H100, H200), written in Triton's Gluon dialect.

A training step holds such a GPU at its power limit, so a pass over memory is never free, even beside other work.
These kernels remove passes that cuBLAS and cuDNN cannot. Each has a portable counterpart, for all other cases.

- `product`: a matrix product with a custom epilogue, on which `swiglu` and `softmax` (the loss) are built.
- `attention_forward`, `attention_backward`: causal attention for heads of 64, and backwards also of 128.
- `symmetric`: a chain of symmetric products in one launch, in fp16, for Muon.
- `experts`: all of a rank's SwiGLU experts, as grouped `product`s over `groups`, and `expert_gradients`.
- `shared`: shared-memory buffers and barriers. `instructions`: cheaper conversions.
- `compat`: all that differs between Triton versions. `launching`: quicker launches, of any Triton kernel.
"""

import functools

import torch

TRITON_VERSIONS = ("3.6", "3.7", "3.8", "3.9")
"""The releases whose compiled code has been checked. Gluon is experimental: both its API and the barriers that its
compiler inserts change between releases. `docs/installing.md` says how to add one."""


@functools.cache
def is_hopper(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) == (9, 0)


@functools.cache
def obstacle(device: torch.device, dtype: torch.dtype) -> str | None:
    """The reason that these kernels cannot run on such tensors, or None if they can. Ask before importing them."""
    if not is_hopper(device):
        return "not a Hopper card"
    if dtype != torch.bfloat16:
        return "not bf16"
    import triton  # its distribution has other names in containers, so the module is asked

    if ".".join(triton.__version__.split(".")[:2]) not in TRITON_VERSIONS:
        return f"Triton {triton.__version__} is not {TRITON_VERSIONS[0]} to {TRITON_VERSIONS[-1]}"
    return None
