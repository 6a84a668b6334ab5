"""FP8's kernels and cuBLAS's products against the reference, in this process."""

import subprocess
import sys

import pytest
import torch

from tests.compare import assert_close
from tests.fp8 import cases
from tests.gpu.test_kda_kernels import BUSY
from yunmo_megatron import fp8
from yunmo_megatron.fp8 import cublas, gpu, reference
from yunmo_megatron.fp8.operands import E4M3
from yunmo_megatron.fp8.projection import multiply
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices, Normalized, Swiglu, SwigluGradient

pytestmark = pytest.mark.gpu
recipes = pytest.mark.parametrize("recipe", cases.RECIPES)
CUDA = torch.device("cuda", 0)


def random(*shape):
    return torch.randn(shape, device=CUDA).bfloat16()


@pytest.mark.parametrize(("form", "granularity"), cases.SCALINGS)
def test_zeros_outliers_and_odd_sizes_are_quantized_bit_for_bit(form, granularity):
    cases.check_quantize(form, granularity, CUDA)


def test_non_finite_values_survive_and_underflows_are_counted():
    cases.check_non_finite_values_survive(gpu, CUDA)
    cases.check_underflows_are_counted(CUDA)


def test_lookalike_calls_on_two_streams_and_in_a_graph_get_their_own_kernels_and_scales():
    def check(matrix, quantized):
        expected = reference.quantize(Matrices([matrix]), request)
        assert_close([*map(reference.dequantize, quantized)], [*map(reference.dequantize, expected)], 0)

    request, side = cases.request(Rows.equal(1, 100, CUDA), E4M3, "tensor", CUDA), torch.cuda.Stream()
    for turn in range(600):
        with torch.cuda.stream(side if turn % 2 else None):
            x = random(100, 129 + turn % 3 * 15) * 4.0 ** -(turn % 7)
            x = x[:, turn % 5 // 4 :][:, :128]
            check(x, gpu.quantize(Matrices([x]), request))
        torch.cuda.synchronize()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph(), stream=side):
        quantized = gpu.quantize(Matrices([x]), request)
    for size in (1e3, 1e-3):
        x.copy_(size * random(100, 128))
        graph.replay()
        check(x, quantized)


@pytest.mark.parametrize("granularity", ["tensor", "vector"])
def test_each_source_with_more_tiles_than_the_card_runs_at_once(granularity):
    """The guess is wrong, so the second pass does all the work again. Approximate sigmoids flip a few roundings."""
    rows = Rows.counted(torch.tensor([5000, 0, 3001, 190]), 8191, CUDA)
    x, gate_up, factors = random(8191, 2048), random(rows.padded, 4096), torch.rand(8191, device=CUDA)
    gate_up[~rows.is_real(CUDA)] = 0
    gradient = SwigluGradient(gate_up, factors, random(rows.padded, 2048), torch.empty_like(factors))
    for source in (Matrices([x]), Normalized(x, gpu.inverse_rms(x, 1e-6), x[0]), Swiglu(gate_up, factors), gradient):
        results = []
        for operations in (gpu, reference):
            quantized = operations.quantize(source, cases.request(rows, E4M3, granularity, CUDA, guess=-20))
            results.append([*map(reference.dequantize, quantized), *[gradient.dfactors.clone()] * (source is gradient)])
        assert_close(*results, 1e-3)


@recipes
def test_products_of_the_same_operands(recipe):
    """Tensor cores that keep a whole sum hold about 14 bits of it, hence the tolerance."""
    quantizer, counts = cases.quantizer_of(recipe), torch.tensor([0, 9000, 1, 0, 2500, 128, 0])
    rows, weights = Rows.counted(counts, 11_629, CUDA), [random(2 * 320, 1000) for _ in counts]
    x = quantizer.quantize(Matrices([random(11_629, 1000)]), rows, weights[0], "input", quantizer.format)
    douts = Matrices([random(11_629, 320), random(11_629, 320)])
    dout = quantizer.quantize(douts, rows, weights[0], "gradient", quantizer.gradient_format)
    one, stack = quantizer.weights(weights[:1], 2), quantizer.weights(weights, 2)
    results = []
    for operations in (gpu, reference):
        totals = list(torch.ones(len(counts), 640, 1000, device=CUDA))
        operations.add_grouped_products(totals, dout.transposed, x.transposed, rows, 2)
        results.append(
            [
                operations.product(x.plain, one.plain.band(384, 768), torch.bfloat16, fast=True),
                operations.product(dout.plain, one.transposed, torch.bfloat16, fast=False),
                operations.product(dout.transposed, x.transposed, torch.float32, fast=False),
                operations.grouped_product(x.plain, stack.plain, rows, torch.bfloat16, stacked=True, trim_to=None),
                operations.grouped_product(
                    dout.plain, stack.transposed, rows, torch.bfloat16, stacked=False, trim_to=1000
                ),
                *totals,
            ]
        )
    assert_close(*results, 6e-3)


@pytest.mark.parametrize("gradients", ["e5m2", "e4m3"])
def test_cublaslt_adds_a_weights_gradient_in_place(gradients):
    """The buffer starts 16 bytes into another, as a weight's part of Megatron's may. Scales change between calls."""
    quantizer, rows = fp8.Quantizer(gradients=gradients), Rows.equal(1, 5000, CUDA)
    buffer = torch.randn(8 + 384 * 1024, device=CUDA)
    total, expected = buffer[4:-4].view(384, 1024), buffer.clone()
    for size in (1e-2, 1e2):
        x = quantizer.quantize(Matrices([size * random(5000, 1024)]), rows, total, "input", quantizer.format).transposed
        dout = Matrices([random(5000, 384) / size / 70])
        dout = quantizer.quantize(dout, rows, total, "gradient", quantizer.gradient_format).transposed
        assert cublas.can_add(total, dout, x)
        cublas.add_product(total, dout, x)
        expected[4:-4] += reference.product(dout, x, torch.float32, fast=False).flatten()
    assert_close(buffer, expected, 1e-3)


@pytest.mark.parametrize("form", ["format", "gradient_format"])
@pytest.mark.parametrize(
    ("tokens", "width", "depth"),
    [(100, 128, 128), (8000, 1100, 384), (128, 4096, 14_336), (2048, 4096, 14_336), (16_384, 6144, 4096)],
)
def test_cublaslts_faster_kernels_give_pytorchs_bits(form, tokens, width, depth):
    """The memory that the result gets is full of NaN. Scales change between calls."""
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("needs a Hopper GPU")
    quantizer, rows = fp8.Quantizer(gradients="e5m2", call_cublaslt=True), Rows.equal(1, tokens, CUDA)
    for size in (1e-2, 1e2):
        weight, source = size * random(width, depth), Matrices([size * random(tokens, depth)])
        x = quantizer.quantize(source, rows, weight, "input", getattr(quantizer, form)).plain
        weight = quantizer.weights([weight], 1).plain
        expected = gpu.product(x, weight, torch.bfloat16, fast=True)
        torch.full_like(expected, torch.nan)
        assert cublas.can_multiply(x, weight, torch.bfloat16) == (tokens > 128)
        assert torch.equal(multiply(quantizer, x, weight, torch.bfloat16, fast=True), expected)


@recipes
@pytest.mark.parametrize(
    "name",
    [
        *("linear", "block", "experts", "idle experts", "experts, counted on the device", "output layer"),
        *("routed", "routed, replayed"),
    ],
)
def test_operations_and_their_gradients(name, recipe):
    cases.check_operation(name, recipe, 4e-2, CUDA, torch.bfloat16, scale=2)


@recipes
@pytest.mark.parametrize("name", ["block", "experts"])
def test_results_repeat_whatever_came_before_and_nan_comes_through(name, recipe):
    function, inputs = cases.operation(name, scale=2)
    quantizer, (x, *others) = cases.quantizer_of(recipe), (tensor.to(CUDA, torch.bfloat16) for tensor in inputs)
    leaves = [tensor.requires_grad_() for tensor in others]

    def run(x):
        out = function(quantizer, x, *leaves)
        return [out, *torch.autograd.grad(out, leaves, torch.ones_like(out))]

    first, poisoned = run(x), x.clone()
    poisoned.view(-1)[77] = torch.inf
    out, *gradients = run(poisoned)
    assert out.isnan().any() and sum(bool(gradient.isnan().any()) for gradient in gradients) >= 2
    for _ in range(2):  # with wrong guesses, and then with right ones
        assert_close(run(x), first, 0)


@recipes
def test_experts_repeat_under_a_collapsed_router_beside_another_process(recipe):
    """Kimi-Linear's widths. Most experts get all tokens or next to none, and the card interrupts the kernels."""
    quantizer, counts = cases.quantizer_of(recipe), torch.tensor([0, 32_768, 1, 0, 20_000, 2, 4097, 129, 8539, 0])
    x, dout, factors = random(65_536, 2304), random(65_536, 2304), torch.rand(65_536, device=CUDA)
    firsts, seconds = ([random(*shape) / 50 for _ in counts] for shape in ((2048, 2304), (2304, 1024)))
    leaves = [tensor.requires_grad_() for tensor in (x, factors, *firsts, *seconds)]

    def run(size):
        out = fp8.swiglu_experts(x, firsts, seconds, counts, quantizer, factors=factors)
        return [out, *(gradient / size for gradient in torch.autograd.grad(out, leaves, size * dout))]

    expected = run(1)
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout.readline()
            for size in (1, 1, 256, 256) * 25:  # every other guess of the gradients' scales is wrong
                assert all(map(torch.equal, run(size), expected))
        finally:
            rival.kill()
