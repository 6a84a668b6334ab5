"""The kernels against the reference: on a GPU, or on a CPU under Triton's interpreter."""

import contextlib
from dataclasses import replace
from unittest import mock

import torch

from tests.compare import assert_close, with_gradients
from yunmo_megatron import fp8
from yunmo_megatron.fp8 import gpu, reference
from yunmo_megatron.fp8.norm import DeferringRMSNorm
from yunmo_megatron.fp8.operands import E4M3, E5M2
from yunmo_megatron.fp8.output_layer import Fp8OutputProducts
from yunmo_megatron.fp8.routed import routed_experts
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices, Request
from yunmo_megatron.fused.routing import route_tokens
from yunmo_megatron.memory import linear_cross_entropy

RECIPES = "tensorwise", "hybrid", "blockwise"
"""For `quantizer_of`. "hybrid" is "tensorwise" with gradients in E5M2."""
SCALINGS = (E4M3, "tensor"), (E5M2, "tensor"), (E4M3, "vector"), (E4M3, "square")


def request(rows, form, granularity, device, guess=0):
    return Request(
        rows=rows,
        format=form,
        granularity=granularity,
        plain=True,
        transposed=True,
        guess=torch.tensor([guess], dtype=torch.int32, device=device),
        tally=torch.zeros(4, dtype=torch.int64, device=device),
    )


def hard_matrices():
    """Each with its groups of rows."""
    wide = torch.randn(150, 200) * torch.randn(150, 200).mul(4).exp()
    outlier = torch.randn(130, 136)
    outlier[129, 135] = -3e30
    edges = torch.tensor([[448.0], [450.0], [57344.0], [1e-38], [1.0625], [1.1875]]).repeat(1, 8)
    yield from ((x, [len(x)]) for x in (wide, outlier, edges, edges[:1], torch.zeros(5, 7), torch.zeros(0, 16)))
    yield wide[:, 3:70], [0, 129, 0, 1, 20, 0]


def same_bits(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        assert torch.equal(ours.scales.cpu(), theirs.scales)
        assert torch.equal(ours.data.cpu().view(torch.uint8), theirs.data.view(torch.uint8))


def check_quantize(form, granularity, device="cpu"):
    """Bit for bit, whether the guess is too low, right or too high."""
    for index, (x, counts) in enumerate(hard_matrices()):
        x, counts = x.bfloat16(), torch.tensor(counts)
        parts = [x, x[:, :5] * 3] if index == 0 else [x]
        rows, own_rows = (
            Rows.counted(counts, len(x), torch.device(place)) if len(counts) > 1 else Rows.equal(1, len(x), place)
            for place in ("cpu", device)
        )
        expected = reference.quantize(Matrices(parts), cpu := request(rows, form, granularity, "cpu"))
        for error in (-8, 0, 8) if granularity == "tensor" and index < 2 else (0,):
            asked = request(own_rows, form, granularity, device, int(cpu.guess) + error)
            same_bits(gpu.quantize(Matrices([part.to(device) for part in parts]), asked), expected)
            assert int(asked.guess) == int(cpu.guess) and asked.tally[2:].tolist() == [error < 0, error != 0]
    data = expected.plain.data
    assert torch.equal(gpu.transpose(data.to(device)).cpu().view(torch.uint8), data.T.view(torch.uint8))


def check_underflows_are_counted(device="cpu"):
    """Every tile is alike, so a sample has the share of the whole. A wrong guess must not count."""
    x = torch.tensor([1.0, 1e-12, 0.0, 1e-12], device=device).repeat(128, 64)
    for granularity, guess in (("tensor", -8), ("tensor", -40), ("vector", 0)):
        asked = request(Rows.equal(1, 128, device), E4M3, granularity, device, guess)
        gpu.quantize(Matrices([x]), asked)
        lost, nonzero = asked.tally[:2].tolist()
        assert 3 * lost == 2 * nonzero > 0


def check_non_finite_values_survive(operations, device="cpu"):
    for form, granularity in SCALINGS:
        for value in (torch.nan, -torch.inf):
            x = torch.randn(9, 20, device=device)
            x[7, 13] = value
            asked = request(Rows.equal(1, 9, device), form, granularity, device)
            plain, transposed = map(reference.dequantize, operations.quantize(Matrices([x]), asked))
            assert plain[7, 13].isnan() and transposed[13, 7].isnan()
            after = operations.quantize(Matrices([torch.ones_like(x)]), replace(asked, transposed=False))
            assert reference.dequantize(after.plain)[:9, :20].eq(1).all(), "the guess that it leaves does no harm"


def _weights(*shapes):
    return [torch.randn(shape) / shape[-1] ** 0.5 for shape in shapes]


def operation(name, scale=1):
    """A function of a quantizer and tensors, and those tensors. No size is a multiple of a block, unless `scale` is."""
    hidden, width, tokens = 72 * scale, 136 * scale, 70 * scale
    if name == "linear":

        def normed_linear(quantizer, x, norm_weight, weight):
            norm = DeferringRMSNorm(hidden, 1e-6, device="meta")
            normed, residual = torch.func.functional_call(norm, {"weight": norm_weight}, x)
            return *fp8.linear(normed, weight, quantizer, parts=2), residual

        return normed_linear, [torch.randn(tokens, 2, hidden), torch.randn(hidden), *_weights((2 * width, hidden))]
    shapes = (2 * width, hidden), (hidden, width)
    if name == "block":
        return lambda quantizer, *all_three: fp8.swiglu_block(*all_three, quantizer), [
            torch.randn(tokens, 2, hidden),
            *_weights(*shapes),
        ]
    if name == "output layer":
        labels = torch.randint(width, (tokens,))
        return lambda quantizer, x, weight: linear_cross_entropy(
            x, weight, labels.to(x.device), chunk_tokens=48 * scale, products=Fp8OutputProducts(quantizer)
        ), [torch.randn(tokens, hidden), *_weights((width + 3, hidden))]
    if name.startswith("routed"):
        chosen = torch.rand(2 * tokens, 4) < torch.tensor([0.02, 0.95, 0, 0.3])

        def routed(quantizer, x, probs, *weights):
            routing, factors = route_tokens(chosen.to(x.device), probs, 3)
            return routed_experts(x, factors, weights[::2], weights[1::2], routing, quantizer, replay="replay" in name)

        return routed, [torch.randn(2 * tokens, hidden), torch.rand(chosen.shape), *_weights(*shapes * 4)]
    counts = torch.tensor([0, 0] if name == "idle experts" else [0, 131 * scale, 5, 0])

    def experts(quantizer, x, factors, *weights):
        on = x.device if name == "experts, counted on the device" else "cpu"
        return fp8.swiglu_experts(x, weights[::2], weights[1::2], counts.to(on), quantizer, factors=factors)

    total = int(counts.sum())
    return experts, [torch.randn(total, hidden), torch.rand(total), *_weights(*shapes * len(counts))]


def quantizer_of(recipe):
    return fp8.Quantizer("tensorwise", "e5m2") if recipe == "hybrid" else fp8.Quantizer(recipe)


def check_operation(name, recipe, tolerance, device="cpu", dtype=torch.float32, scale=1):
    """Outputs and gradients. A last bit's difference before a rounding can change an FP8 value by a whole step."""
    function, inputs = operation(name, scale)
    inputs = [x.to(dtype) for x in inputs]
    expected = with_gradients(lambda *tensors: function(quantizer_of(recipe), *tensors), *inputs)
    kernels = ("quantize", "inverse_rms", "norm_gradients", "grouped_product", "add_grouped_products")
    kernels += ("sum_rows",)
    interpreted = mock.patch.multiple(reference, **{kernel: getattr(gpu, kernel) for kernel in kernels})
    with interpreted if device == "cpu" else contextlib.nullcontext():
        actual = with_gradients(
            lambda *tensors: function(quantizer_of(recipe), *tensors), *(x.to(device) for x in inputs)
        )
    assert_close(actual, expected, tolerance)
