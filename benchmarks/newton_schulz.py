"""Five Newton-Schulz steps on fp32 matrices, beside emerging-optimizers, Dion and gram-newton-schulz, if installed."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from importlib.util import find_spec

import torch
from emerging_optimizers.orthogonalized_optimizers import muon_utils
from emerging_optimizers.triton_kernels import syrk
from torch import Tensor

from benchmarks.report import Report, Row, arguments
from benchmarks.timing import ceiling_tflops, median_ms, relative_error
from yunmo_megatron.optim import newton_schulz
from yunmo_megatron.optim.plan import Matrix, flops

SHAPES = (8, 4096, 4096), (8, 4096, 14336), (16, 1024, 4096), (128, 1024, 2304)
PEERS = "emerging_optimizers", "dion", "gram_newton_schulz"
Peer = Callable[[Tensor], object]


def keep_large_tiles() -> None:
    """The peer's own search takes many minutes. These eight are the candidates that suit large matrices."""
    kernel = syrk.syrk_kernel_bf16
    kernel.configs = [
        config
        for config in kernel.configs
        if (config.kwargs["TILE_M"], config.kwargs["TILE_N"], config.num_warps) in ((128, 128, 4), (128, 256, 8))
        and config.kwargs["TILE_K"] == 64
        and config.kwargs["GROUP_SIZE_M"] in (4, 8)
        and config.num_stages in (3, 4)
        and config.num_ctas == 1
    ]


def peer(matrices: Tensor, syrk: bool = False) -> Tensor:
    return muon_utils.newton_schulz(matrices, 5, coefficient_type="simple", use_syrk=syrk)


def peers(packages: Sequence[str]) -> Iterator[tuple[str, Peer]]:
    if "emerging_optimizers" in packages:
        keep_large_tiles()
        yield "one by one", lambda matrices: [peer(matrix) for matrix in matrices]
        yield "syrk", lambda matrices: [peer(matrix, syrk=True) for matrix in matrices]
        yield "batched", peer
    if "dion" in packages:
        from dion import newton_schulz_triton as dion

        for kernel in (dion.ns_line_1_kernel, dion.ns_line_2_kernel):  # as in `keep_large_tiles`
            kernel.configs = [
                config
                for config in kernel.configs
                if (config.kwargs["BLOCK_SIZE_M"], config.kwargs["BLOCK_SIZE_K"], config.num_stages) == (128, 64, 3)
                and (config.kwargs["BLOCK_SIZE_N"], config.num_warps) in ((128, 4), (128, 8), (256, 8))
            ]
        yield "Dion", dion.newton_schulz_triton
    if "gram_newton_schulz" in packages:
        from gram_newton_schulz import GramNewtonSchulz

        kernels = find_spec("quack") is not None
        name = "gram-newton-schulz" if kernels else "gram-newton-schulz, without its kernels"
        yield name, GramNewtonSchulz(ns_use_kernels=kernels, compile_kwargs={"fullgraph": True, "dynamic": False})


def in_fp64(matrix: Tensor) -> Tensor:
    x = matrix.double() / matrix.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def measure(count: int, rows: int, columns: int, ceiling: float, rivals: dict[str, Peer]) -> Row:
    matrices = torch.randn(count, rows, columns, device="cuda")
    times = median_ms({name: partial(work, matrices) for name, work in {"ours": newton_schulz, **rivals}.items()})
    left, right = (torch.linalg.qr(torch.randn(size, rows, device="cuda")).Q for size in (rows, columns))
    decaying = (left.double() / torch.arange(1, rows + 1, device="cuda") @ right.double().T).float()
    exact, ours = in_fp64(decaying), times.pop("ours")
    floor = count * flops(Matrix(rows, columns)) / ceiling / 1e9
    in_a_row = median_ms({"ours": lambda: [newton_schulz(matrices).shape for _ in range(10)]}, 3)["ours"] / 10
    return {
        "matrices": f"{count} of {rows} x {columns}",
        "ours, ms": ours,
        **times,
        "speed-up": min(times.values(), default=torch.nan) / ours,
        "over FLOP floor": ours / floor,
        "the same, ten calls in a row": in_a_row / floor,
        "error": relative_error(newton_schulz(decaying), exact),
        "peer's error": relative_error(peer(decaying), exact),
    }


if __name__ == "__main__":
    args = arguments(__doc__, PEERS)
    report = Report(args.json)
    torch.set_float32_matmul_precision("medium")  # emerging-optimizers then iterates in bf16, its fastest
    if missing := [package for package in args.only if find_spec(package) is None]:
        print(f"Not installed, so left out: {', '.join(missing)}")
    rivals, ceiling = dict(peers([package for package in args.only if package not in missing])), ceiling_tflops()
    report.add("The card's ceiling", [{"bf16 TFLOP/s": ceiling}])
    rows = []
    for shape in SHAPES:
        rows.append(measure(*shape, ceiling, rivals))
        report.keep("Newton-Schulz", rows)
    report.add("Newton-Schulz", rows)
