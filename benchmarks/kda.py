"""`serial_chunk_kda` beside FLA's `chunk_kda`, forward and backward, with heads of 128."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fla.ops.kda import chunk_kda
from torch import Tensor

import yunmo_megatron
from benchmarks.report import Report, Row, arguments
from benchmarks.timing import median_ms, peak_gib, relative_error
from yunmo_megatron.kda import serial_chunk_kda


def measure(tokens: int, heads: int, segment: int, with_peer: bool) -> Row:
    normal = partial(torch.randn, device="cuda", dtype=torch.bfloat16)
    q, k, v, g, dout = (normal(1, tokens, heads, 128) for _ in range(5))
    A_log, dt_bias = normal(heads).float() * 0.3, normal(heads * 128).float() - 4
    leaves = [t.requires_grad_() for t in (q, k, v, g, normal(1, tokens, heads).sigmoid(), A_log, dt_bias)]

    def both_ways(kernel: Callable[..., Any]) -> list[Tensor]:
        options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True}
        out, _ = kernel(*leaves[:5], A_log=A_log, dt_bias=dt_bias, **options)
        return [out.detach(), *torch.autograd.grad(out, leaves, dout)]

    rivals = {"ours": partial(both_ways, partial(serial_chunk_kda, segment_size=segment))}
    rivals |= {"FLA": partial(both_ways, chunk_kda)} if with_peer else {}
    times, floor = median_ms(rivals, 5), 5 * q.nbytes / 2**30
    row = {"tokens": tokens, "heads": heads, "segment": segment, "floor, GiB": floor}
    for name, work in rivals.items():
        row |= {f"{name}, ms": times[name], f"{name}, GiB over floor": peak_gib(work) - floor}
    if with_peer:
        errors = list(map(relative_error, rivals["ours"](), rivals["FLA"]()))
        row |= {"time ratio": times["ours"] / times["FLA"], "largest error": max(errors), "errors": errors}
    return row


if __name__ == "__main__":
    report = Report(arguments(__doc__).json)
    with yunmo_megatron.apply("kernel-presets", defaults=False):
        cases = (
            (131_072, 32, 12_288, True),
            (131_072, 32, 8192, True),
            (131_072, 8, 32_768, True),
            (1_310_720, 8, 32_768, False),
        )
        report.add("KDA", [measure(*case) for case in cases])
