"""Run the kernels' cases under Triton's interpreter: `TRITON_INTERPRET=1 python -m tests.fp8.interpreting`."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

from tests.fp8 import cases
from yunmo_megatron.fp8 import gpu

_FP8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def mend_the_interpreter():
    """It rounds FP8's ties and subnormal numbers otherwise than a GPU's `cvt.rn.satfinite`, which this follows."""
    stock_convert, stock_patch = interpreter._convert_float, interpreter._patch_lang_tensor

    def convert(data, source, target, rounding):
        if source in _FP8:
            values = torch.from_numpy(data.copy()).view(_FP8[source]).float().numpy()
            return values.astype(interpreter._get_np_dtype(target))
        if target in _FP8:
            largest = torch.finfo(_FP8[target]).max
            return torch.from_numpy(data.copy()).clamp(-largest, largest).to(_FP8[target]).view(torch.uint8).numpy()
        if source == tl.bfloat16 and target == tl.float32:
            return data.astype(np.uint32) << 16
        return stock_convert(data, source, target, rounding)

    def patch_tensor(tensor, *args):  # NumPy 2 refuses int(array) for an array of one element
        stock_patch(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._convert_float, interpreter._patch_lang_tensor = convert, patch_tensor


def main():
    mend_the_interpreter()
    np.seterr(all="ignore")
    torch.manual_seed(0)
    gpu._multiprocessors = lambda device: 3
    gpu._SPAN, gpu._SECOND_PASS_PROGRAMS = 1, 3  # so that every loop goes round more than once
    for scaling in cases.SCALINGS:
        cases.check_quantize(*scaling)
    cases.check_underflows_are_counted()
    cases.check_non_finite_values_survive(gpu)
    cases.check_operation("block", "tensorwise", 2e-3)
    for recipe in cases.RECIPES:
        for name in ("linear", "experts"):
            cases.check_operation(name, recipe, 2e-3)


if __name__ == "__main__":
    main()
