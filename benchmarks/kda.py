"""KDA's delta rule beside FLA's, forward and backward, with heads of 128: in one call, and by segments."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from fla.ops.kda import chunk_kda as flas_chunk_kda
from torch import Tensor

import yunmo_megatron
from benchmarks.report import Report, Row, arguments
from benchmarks.timing import median_ms, peak_gib, relative_error
from yunmo_megatron.kda import chunk_kda, serial_chunk_kda
from yunmo_megatron.kda.kernels import document_arguments
from yunmo_megatron.sequence import Documents

Kernel = Callable[..., Any]
DECAYS = {"as initialized": None, "-20 a token": 20.0}
"""The gate's bias. Our kernels take more levels for a stronger decay, and at -20 they take the most."""


def problem(tokens: int, heads: int, documents: int = 1, bias: float | None = None) -> Callable[[Kernel], list[Tensor]]:
    """A function that runs a kernel both ways. With no `bias` the gate is as Megatron initializes it."""
    normal, uniform = partial(torch.randn, device="cuda", dtype=torch.bfloat16), partial(torch.rand, device="cuda")
    q, k, v, g, dout = (normal(1, tokens, heads, 128) for _ in range(5))
    A_log, dt_bias = (1 + 15 * uniform(heads)).log(), (1e-3 * 100 ** uniform(heads * 128)).expm1().log()
    if bias is not None:
        A_log, dt_bias = torch.zeros_like(A_log), torch.full_like(dt_bias, bias)
    leaves = [t.requires_grad_() for t in (q, k, v, g, uniform(1, tokens, heads), A_log, dt_bias)]
    options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True, "A_log": A_log, "dt_bias": dt_bias}
    options |= document_arguments(Documents.from_lengths([tokens // documents] * documents), q.device)

    def both_ways(kernel: Kernel) -> list[Tensor]:
        out, _ = kernel(*leaves[:5], **options)
        return [out.detach(), *torch.autograd.grad(out, leaves, dout)]

    return both_ways


def in_one_call(tokens: int, heads: int, documents: int = 1, decay: str = "as initialized") -> Row:
    run = problem(tokens, heads, documents, DECAYS[decay])
    times = median_ms({"ours, ms": partial(run, chunk_kda), "FLA, ms": partial(run, flas_chunk_kda)})
    row = {"tokens": tokens, "heads": heads, "documents": documents, "decay": decay}
    return row | times | {"speed-up": times["FLA, ms"] / times["ours, ms"]}


def by_segments(tokens: int, heads: int, segment: int, with_peer: bool = True) -> Row:
    run = problem(tokens, heads)
    rivals = {"ours": partial(run, partial(serial_chunk_kda, segment_size=segment))}
    rivals |= {"FLA": partial(run, flas_chunk_kda)} if with_peer else {}
    times, floor = median_ms(rivals, 5), 5 * tokens * heads * 128 * 2 / 2**30
    row = {"tokens": tokens, "heads": heads, "segment": segment, "floor, GiB": floor}
    for name, work in rivals.items():
        row |= {f"{name}, ms": times[name], f"{name}, GiB over floor": peak_gib(work) - floor}
    if with_peer:
        errors = list(map(relative_error, rivals["ours"](), rivals["FLA"]()))
        row |= {"time ratio": times["ours"] / times["FLA"], "largest error": max(errors), "errors": errors}
    return row


def main() -> None:
    shapes: list[tuple[Any, ...]] = [(tokens, heads) for tokens in (4096, 32_768, 131_072) for heads in (4, 16, 32)]
    shapes += [(32_768, 32, 8), (32_768, 32, 1, "-20 a token"), (32_768, 32, 8, "-20 a token")]
    segments = (131_072, 32, 8192), (131_072, 8, 32_768), (1_310_720, 8, 32_768, False)
    parts = {
        "one-call": lambda: [in_one_call(*shape) for shape in shapes],
        "segments": lambda: [by_segments(*case) for case in segments],
    }
    args = arguments(__doc__, list(parts))
    report = Report(args.json)
    with yunmo_megatron.apply("kernel-presets", defaults=False):
        for part in args.only:
            report.add(part, parts[part]())


if __name__ == "__main__":
    main()
