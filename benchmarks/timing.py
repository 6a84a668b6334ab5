"""Timing and peak memory of GPU work."""

import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor


def elapsed_ms(work: Callable[[], Any]) -> float:
    """By the host's clock, so that launch and planning time count."""
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return 1e3 * (time.perf_counter() - began)


def median_ms(rivals: Mapping[str, Callable[[], Any]], repeats: int = 9) -> dict[str, float]:
    """After a warm-up the rivals take turns, so that each meets the card equally hot."""
    for work in rivals.values():
        work()
    rounds = [{name: elapsed_ms(work) for name, work in rivals.items()} for _ in range(repeats)]
    return {name: statistics.median(times[name] for times in rounds) for name in rivals}


def peak_gib(work: Callable[[], Any]) -> float:
    """Above what was allocated before."""
    before = torch.cuda.memory_allocated()
    torch.cuda.reset_peak_memory_stats()
    work()
    return (torch.cuda.max_memory_allocated() - before) / 2**30


def ceiling_tflops() -> float:
    """The rate of a large bf16 matrix product."""
    left, right = torch.randn(2, 8192, 8192, device="cuda", dtype=torch.bfloat16)
    return 10 * 2 * 8192**3 / median_ms({"product": lambda: [left @ right.T for _ in range(10)]})["product"] / 1e9


def relative_error(actual: Tensor, expected: Tensor) -> float:
    return float(torch.dist(actual.float(), expected.float()) / expected.float().norm())
