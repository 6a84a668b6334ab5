"""FP8's products from their definition, in fp64, with none of the library's code and none of PyTorch's FP8."""

import math

import torch
import torch.nn.functional as F

FORMATS = {"e4m3": (3, -6, 448.0, 2), "e5m2": (2, -14, 57344.0, 8)}
"""Bits of the significand, the lowest normal exponent, the largest number, and the step of a tensor's exponent."""


def rounded(x, name, block=None):
    """`x` after FP8, with a scale for each `block` of rows and columns, or one for all."""
    bits, lowest, largest, step = FORMATS[name]
    out = torch.zeros_like(x, dtype=torch.float64)
    height, width = block or x.shape
    for row in range(0, len(x), max(height, 1)):
        for column in range(0, x.shape[1], max(width, 1)):
            part = x[row : row + height, column : column + width].double()
            if peak := float(part.abs().max()):
                multiple = 1 if block else step
                scale = 2.0 ** (math.ceil(math.log2(peak / largest) / multiple) * multiple)
                spacing = scale * 2.0 ** ((part / scale).abs().log2().floor().clamp(min=lowest) - bits)
                out[row : row + height, column : column + width] = (part / spacing).round() * spacing  # ties to even
    return out


class Linear(torch.autograd.Function):
    """`x @ weight.T`, for matrices. The recipe "hybrid" is "tensorwise" with gradients in E5M2."""

    @staticmethod
    def forward(ctx, x, weight, recipe):
        ctx.vector, square = ((1, 128), (128, 128)) if recipe == "blockwise" else (None, None)
        ctx.x, ctx.weight, ctx.gradients = x, rounded(weight, "e4m3", square), "e5m2" if recipe == "hybrid" else "e4m3"
        return rounded(x, "e4m3", ctx.vector) @ ctx.weight.T

    @staticmethod
    def backward(ctx, dout):
        dweight = rounded(dout.T, ctx.gradients, ctx.vector) @ rounded(ctx.x.T, "e4m3", ctx.vector).T
        return rounded(dout, ctx.gradients, ctx.vector) @ ctx.weight, dweight, None


def swiglu(x, gate_and_up, down, factors, recipe):
    gate, up = Linear.apply(x, gate_and_up, recipe).chunk(2, 1)
    return Linear.apply(F.silu(gate) * up * factors[:, None], down, recipe)
