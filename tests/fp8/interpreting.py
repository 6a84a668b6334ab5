"""Run the kernels' cases under Triton's interpreter: `TRITON_INTERPRET=1 python -m tests.fp8.interpreting`."""

import torch

from tests.fp8 import cases
from tests.kernels.interpreter import mend_the_interpreter
from yunmo_megatron.fp8 import gpu, quantize_kernels


def main():
    mend_the_interpreter()
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)  # new tensors then hold NaN, which shows wherever a kernel leaves a gap
    quantize_kernels._to_fp8 = lambda x, dtype: x.to(dtype)  # the interpreter runs no assembly
    gpu._multiprocessors = lambda device: 3
    gpu._SPAN, gpu._SECOND_PASS_PROGRAMS = 1, 3  # so that every loop goes round more than once
    for scaling in cases.SCALINGS:
        cases.check_quantize(*scaling)
    cases.check_underflows_are_counted()
    cases.check_non_finite_values_survive(gpu)
    for recipe in cases.RECIPES:
        for name in ("linear", "experts", "idle experts", *["block", "routed"] * (recipe != "blockwise")):
            cases.check_operation(name, recipe, 2e-3)


if __name__ == "__main__":
    main()
