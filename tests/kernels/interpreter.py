"""Make Triton's interpreter round as a GPU does. A process that uses it has to start with `TRITON_INTERPRET=1`."""

import numpy as np
import torch
import triton.language as tl
from triton.runtime import interpreter

_FP8 = {tl.float8e4nv: torch.float8_e4m3fn, tl.float8e5: torch.float8_e5m2}


def mend_the_interpreter():
    """It rounds ties and subnormal numbers otherwise than a GPU's `cvt.rn`, and multiplies bf16's bits as integers."""
    stock_convert, stock_patch = interpreter._convert_float, interpreter._patch_lang_tensor
    stock_dot = interpreter.InterpreterBuilder.create_dot

    def convert(data, source, target, rounding):
        if source in _FP8:
            values = torch.from_numpy(data.copy()).view(_FP8[source]).float().numpy()
            return values.astype(interpreter._get_np_dtype(target))
        if target in _FP8:
            largest = torch.finfo(_FP8[target]).max
            return torch.from_numpy(data.copy()).clamp(-largest, largest).to(_FP8[target]).view(torch.uint8).numpy()
        if source == tl.bfloat16 and target == tl.float32:
            return data.astype(np.uint32) << 16
        if source == tl.float32 and target == tl.bfloat16:
            return torch.from_numpy(data.copy()).bfloat16().view(torch.uint16).numpy()
        return stock_convert(data, source, target, rounding)

    def dot(self, a, b, *rest):
        a, b = (self.cast_impl(x, tl.float32) if x.dtype.scalar == tl.bfloat16 else x for x in (a, b))
        return stock_dot(self, a, b, *rest)

    def patch_tensor(tensor, *args):  # NumPy 2 refuses int(array) for an array of one element
        stock_patch(tensor, *args)
        tensor.__index__ = lambda self: int(self.handle.data.item())

    interpreter._convert_float, interpreter._patch_lang_tensor = convert, patch_tensor
    interpreter.InterpreterBuilder.create_dot = dot
    np.seterr(all="ignore")
    # Outside its debug mode, it works out whether each integer operation overflows, and then ignores the answer.
    interpreter.interpreter_builder.options = interpreter.InterpreterOptions(sanitize_overflow=False)
    _patch_once_a_launch()


def _patch_once_a_launch():
    """It patches all of `triton.language` anew at each call of one jitted function by another: most of its time."""
    patch, launch, patched = interpreter._patch_lang, interpreter.GridExecutor.__call__, {}

    def patch_once(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    def launch_afresh(*args, **kwargs):
        patched.clear()
        return launch(*args, **kwargs)

    interpreter._patch_lang, interpreter.GridExecutor.__call__ = patch_once, launch_afresh
