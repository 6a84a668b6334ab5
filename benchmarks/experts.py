"""An expert layer from routed tokens to summed output, beside PyTorch's grouped product with separate passes."""

from collections.abc import Callable
from functools import partial

import torch
from megatron.core.fusions.fused_bias_swiglu import weighted_bias_swiglu_impl
from torch import Tensor

from benchmarks.report import Report, Row, arguments
from benchmarks.timing import median_ms, relative_error
from yunmo_megatron.fused.experts import grouped_linear
from yunmo_megatron.fused.routing import route_tokens
from yunmo_megatron.fused.rows import sum_rows, take_rows
from yunmo_megatron.hopper.experts import swiglu_experts

TOKENS, TOP_K, CALLS = 32_768, 8, 10
SHAPES = {"Kimi-Linear slice": (32, 2304, 1024), "64-experts": (64, 1024, 768), "Qwen3-30B-A3B": (128, 2048, 768)}
"""Experts, hidden size and an expert's width."""


def layers(experts: int, hidden: int, width: int, skew: float = 0) -> tuple[dict[str, Callable[[], Tensor]], Tensor]:
    """Both forward passes, and a gradient for their output. With `skew` some experts are chosen far more often."""
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    first, second = list(normal(experts, 2 * width, hidden) / 48), list(normal(experts, hidden, width) / 32)
    for weight in (*first, *second):
        weight.requires_grad_().main_grad = torch.zeros_like(weight, dtype=torch.float32)
    x, scores = normal(TOKENS, hidden).requires_grad_(), normal(TOKENS, experts).float() + skew * normal(experts)
    chosen = torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(TOP_K).indices, True)
    weights = scores.sigmoid().requires_grad_()

    def ours() -> Tensor:
        routing, factors = route_tokens(chosen, weights, TOP_K)
        return swiglu_experts(x, factors, first, second, routing, notify=False)

    def separate() -> Tensor:
        (ends, sources, _), factors = route_tokens(chosen, weights, TOP_K)
        linear = partial(grouped_linear, ends=ends, notify=False)
        active = weighted_bias_swiglu_impl(linear(take_rows(x, sources), first), None, factors[:, None])
        return sum_rows(linear(active, second), sources, TOKENS)

    return {"ours": ours, "separate passes": separate}, normal(TOKENS, hidden)


def measure(name: str, skew: float) -> Row:
    (rivals, dout), (_, hidden, width) = layers(*SHAPES[name], skew), SHAPES[name]
    flops, row = (
        CALLS * 6 * TOKENS * TOP_K * hidden * width / 1e9,
        {"shape": name, "load": ("even", "lopsided")[skew > 0]},
    )
    outs = {rival: forward() for rival, forward in rivals.items()}
    works = {f"{rival}, forward": forward for rival, forward in rivals.items()}
    works |= {f"{rival}, backward": partial(out.backward, dout, retain_graph=True) for rival, out in outs.items()}
    times = median_ms({key: lambda work=work: [work() is None for _ in range(CALLS)] for key, work in works.items()}, 5)
    rates = {key: flops * (1 + key.endswith("backward")) / ms for key, ms in times.items()}
    return row | rates | {"difference": relative_error(*(out.detach() for out in outs.values()))}


if __name__ == "__main__":
    cases = [*((name, 0.0) for name in SHAPES), ("Kimi-Linear slice", 2.0)]
    Report(arguments(__doc__).json).add("TFLOP/s", [measure(*case) for case in cases])
