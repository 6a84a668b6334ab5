"""Each of FP8's kernels against its floor, at the sizes of `dense-1b` and of Kimi-Linear's experts."""

from collections.abc import Callable, Iterator
from functools import partial
from unittest import mock

import torch
import torch.nn.functional as F
from torch import Tensor
from triton.testing import do_bench

from benchmarks.report import Report, Row, arguments
from yunmo_megatron import fp8
from yunmo_megatron.fp8 import cublas, gpu
from yunmo_megatron.fp8.operands import E4M3, Granularity, Quantized
from yunmo_megatron.fp8.projection import add_weight_gradient
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices, Normalized, Request, Source, Swiglu, SwigluGradient

TOKENS, HIDDEN, FFN = 32_768, 2048, 8192
EXPERTS, CHOSEN, EXPERT_HIDDEN, EXPERT_FFN = 32, 8, 2304, 1024
RECIPES: tuple[fp8.Recipe, ...] = "tensorwise", "blockwise"
TILES = [gpu.Tile(*tile) for tile in ((32, 128, 4), (64, 128, 8), (128, 64, 8), (64, 64, 8), (128, 128, 16))]
GROUPED_TILES = [gpu.GroupedTile(*tile) for tile in ((256, 8, 3, False), (256, 8, 4, False), (128, 8, 5, True))]
CUDA = torch.device("cuda", 0)


def random(*shape: int) -> Tensor:
    return torch.randn(shape, device=CUDA, dtype=torch.bfloat16)


def timed(work: Callable[[], object]) -> float:
    """Milliseconds on the GPU, with its cache cleared before each run."""
    return do_bench(work, warmup=10, rep=50, return_mode="median")


def sources() -> Iterator[tuple[str, Source, int]]:
    """Each with the bytes that have to move: its inputs once, and a byte for each entry of both orientations."""
    x, gate_up = random(TOKENS, HIDDEN), random(TOKENS, 2 * FFN)
    yield "quantize", Matrices([x]), 4 * x.numel()
    yield "RMSNorm", Normalized(x, gpu.inverse_rms(x, 1e-5), x[0]), 4 * x.numel()
    yield "SwiGLU", Swiglu(gate_up, None), 6 * TOKENS * FFN
    yield "SwiGLU's gradient", SwigluGradient(gate_up, None, random(TOKENS, FFN), None), 10 * TOKENS * FFN


def quantizing(source: Source, granularity: Granularity, wrong_guess: bool = False) -> float:
    guess, tally = torch.zeros(1, dtype=torch.int32, device=CUDA), torch.zeros(4, dtype=torch.int64, device=CUDA)
    rows = Rows.equal(1, TOKENS, CUDA)
    request = Request(
        rows=rows, format=E4M3, granularity=granularity, plain=True, transposed=True, guess=guess, tally=tally
    )
    return timed(lambda: (wrong_guess and guess.fill_(100), gpu.quantize(source, request)))


def passes() -> Iterator[Row]:
    big = random(TOKENS, FFN)
    ms_a_byte = timed(partial(torch.empty_like(big).copy_, big)) / (4 * big.numel())
    yield {"kernel": "a copy", "ms": ms_a_byte * 4 * big.numel(), "TB/s": 1e-9 / ms_a_byte}
    for name, source, size in sources():
        for granularity, wrong in (("tensor", False), ("tensor", True), ("vector", False)):
            ms, scales = quantizing(source, granularity, wrong), f"{granularity}{', wrong guess' * wrong}"
            yield {
                "kernel": f"{name}, {scales}",
                "ms": ms,
                "TB/s": size / ms / 1e9,
                "over floor": ms / size / ms_a_byte,
            }
    x, data = random(TOKENS, HIDDEN), big.to(E4M3.dtype)
    for name, work, size in (
        ("root mean squares", partial(gpu.inverse_rms, x, 1e-5), 2 * x.numel()),
        ("transpose", partial(gpu.transpose, data), 2 * data.numel()),
    ):
        ms = timed(work)
        yield {"kernel": name, "ms": ms, "TB/s": size / ms / 1e9, "over floor": ms / size / ms_a_byte}


def quantized(recipe: fp8.Recipe, rows: Rows, x: Tensor, dout: Tensor, weights: list[Tensor]) -> list[Quantized]:
    quantizer = fp8.Quantizer(recipe)
    return [
        quantizer.quantize(Matrices([x]), rows, weights[0], "input", quantizer.format),
        quantizer.quantize(Matrices([dout]), rows, weights[0], "gradient", quantizer.gradient_format),
        quantizer.weights(weights, 1),
    ]


def rates(label: str, flops: float, works: dict[str, Callable[[], object]]) -> Row:
    return {"TFLOP/s": label} | {name: flops / timed(work) / 1e9 for name, work in works.items()}


def products(outer: int, inner: int) -> Iterator[Row]:
    x, dout, weight = random(TOKENS, inner), random(TOKENS, outer), random(outer, inner)
    flops, total = 2 * TOKENS * outer * inner, torch.zeros(outer, inner, device=CUDA)
    yield rates(f"{outer} x {inner}, bf16", flops, {"forward": partial(F.linear, x, weight)})
    for recipe in RECIPES:
        qx, qdout, qweight = quantized(recipe, Rows.equal(1, TOKENS, CUDA), x, dout, [weight])
        input_gradient = partial(gpu.product, qdout.plain, qweight.transposed, x.dtype)
        works = {
            "forward": partial(gpu.product, qx.plain, qweight.plain, x.dtype, fast=True),
            "input's gradient": partial(input_gradient, fast=False),
            "the same, fast": partial(input_gradient, fast=True),
            "weight's gradient, added": partial(add_weight_gradient, total, qdout.transposed, qx.transposed),
        }
        if recipe == "tensorwise":
            works["the same, in the product"] = partial(works["weight's gradient, added"], in_product=True)
            works["forward, our choice of kernel"] = partial(cublas.fast_product, qx.plain, qweight.plain)
        yield rates(f"{outer} x {inner}, {recipe}", flops, works)


def grouped(outer: int, inner: int, tiles: bool = False) -> Iterator[Row]:
    tokens = TOKENS * CHOSEN
    counts = torch.multinomial(torch.rand(EXPERTS) + 0.5, tokens, replacement=True).bincount(minlength=EXPERTS)
    x, dout, weights = random(tokens, inner), random(tokens, outer), random(EXPERTS, outer, inner)
    rows, totals = Rows.counted(counts, tokens, CUDA), list(torch.zeros(EXPERTS, outer, inner, device=CUDA))
    flops, ends = 2 * tokens * outer * inner, counts.cumsum(0).to(CUDA, torch.int32)
    yield rates(f"{outer} x {inner}, bf16", flops, {"forward": partial(F.grouped_mm, x, weights.mT, offs=ends)})
    choices = [("tensorwise", tile) for tile in GROUPED_TILES] if tiles else [(recipe, None) for recipe in RECIPES]
    for recipe, tile in choices:
        qx, qdout, qweights = quantized(recipe, rows, x, dout, list(weights))
        multiply = partial(gpu.grouped_product, rows=rows, dtype=x.dtype)
        works = {
            "forward": partial(multiply, qx.plain, qweights.plain, stacked=True, trim_to=outer),
            "input's gradient": partial(multiply, qdout.plain, qweights.transposed, stacked=False, trim_to=inner),
            "weights' gradients": partial(gpu.add_grouped_products, totals, qdout.transposed, qx.transposed, rows, 1),
        }
        with mock.patch.dict(gpu.GROUPED_TILES, {False: tile} if tile else {}):
            yield rates(f"{outer} x {inner}, {tuple(tile) if tile else recipe}", flops, works)


def other_tiles() -> Iterator[Row]:
    for name, source, size in sources():
        row: Row = {"TB/s": name}
        for tile in (gpu.TILES[type(source), False], *TILES):
            with mock.patch.dict(gpu.TILES, {(type(source), False): tile}):
                row["{} x {}, {} warps".format(*tile)] = size / quantizing(source, "tensor") / 1e9
        yield row


def main() -> None:
    dense = (3072, HIDDEN), (HIDDEN, HIDDEN), (2 * FFN, HIDDEN), (HIDDEN, FFN)
    experts = (2 * EXPERT_FFN, EXPERT_HIDDEN), (EXPERT_HIDDEN, EXPERT_FFN)
    parts: dict[str, Callable[[], list[Row]]] = {
        "passes": lambda: list(passes()),
        "products": lambda: [row for shape in dense for row in products(*shape)],
        "experts": lambda: [row for shape in experts for row in grouped(*shape)],
        "tiles": lambda: list(other_tiles()),
        "expert-tiles": lambda: [row for shape in experts for row in grouped(*shape, tiles=True)],
    }
    args = arguments(__doc__, list(parts))
    report = Report(args.json)
    for part in args.only:
        report.add(part, parts[part]())


if __name__ == "__main__":
    main()
