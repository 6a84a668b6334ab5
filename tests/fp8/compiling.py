"""Compile FP8's kernels for Hopper, as `tests.kernels.compiling` does: `python -m tests.fp8.compiling`.

cuBLAS's products go to PyTorch's checks of their layouts, with tensors that pretend to be on a GPU.
"""

from unittest import mock

import torch
from torch._subclasses import FakeTensorMode

from tests.fp8 import cases
from tests.kernels.compiling import main, zeros
from yunmo_megatron.fp8 import gpu, reference
from yunmo_megatron.fp8.operands import E4M3
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices


def checked_product(left, right, dtype, *, fast):
    with FakeTensorMode():
        left, right = (
            operand._replace(
                **{
                    name: torch.empty_strided(real.shape, real.stride(), dtype=real.dtype, device="cuda")
                    for name, real in zip(("data", "scales"), operand, strict=False)
                }
            )
            for operand in (left, right)
        )
        out = gpu.product(left, right, dtype, fast=fast)
    return torch.zeros(out.shape, dtype=out.dtype)


def quantize_lookalikes():
    """Calls with one padded shape, for some of which Triton compiles another kernel."""
    x = zeros(100, 128)
    for matrix in (x, x[:1], x[:, :100], x.half(), zeros(x.numel() + 1)[1:].view_as(x), zeros(100, 129)[:, :128]):
        gpu.quantize(Matrices([matrix]), cases.request(Rows.equal(1, len(matrix), x.device), E4M3, "tensor", "cpu"))


def launch():
    quantize_lookalikes()
    kernels = ("quantize", "inverse_rms", "grouped_product", "add_grouped_products", "sum_rows")
    gpu.transpose(torch.zeros(128, 128).to(torch.float8_e5m2))
    with mock.patch.multiple(reference, product=checked_product, **{name: getattr(gpu, name) for name in kernels}):
        for recipe in cases.RECIPES:
            for name in ("linear", "block", "experts", *["routed"] * (recipe != "blockwise")):
                function, inputs = cases.operation(name, scale=16)
                outs = function(cases.quantizer_of(recipe), *(x.bfloat16().requires_grad_() for x in inputs))
                sum(out.sum() for out in (outs if isinstance(outs, tuple) else [outs])).backward()


if __name__ == "__main__":
    main(launch)
