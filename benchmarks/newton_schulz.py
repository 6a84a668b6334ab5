"""Five Newton-Schulz steps on fp32 matrices, beside each mode of emerging-optimizers."""

import torch
from emerging_optimizers.orthogonalized_optimizers import muon_utils
from emerging_optimizers.triton_kernels import syrk
from torch import Tensor

from benchmarks.report import Report, Row, arguments
from benchmarks.timing import ceiling_tflops, median_ms, relative_error
from yunmo_megatron.optim import newton_schulz
from yunmo_megatron.optim.plan import Matrix, flops

SHAPES = (8, 4096, 4096), (8, 4096, 14336), (16, 1024, 4096), (128, 1024, 2304)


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


def in_fp64(matrix: Tensor) -> Tensor:
    x = matrix.double() / matrix.double().norm()
    for _ in range(5):
        gram = x @ x.T
        x = 3.4445 * x + (-4.7750 * gram + 2.0315 * gram @ gram) @ x
    return x


def measure(count: int, rows: int, columns: int, ceiling: float) -> Row:
    matrices = torch.randn(count, rows, columns, device="cuda")
    times = median_ms(
        {
            "ours": lambda: newton_schulz(matrices),
            "one by one": lambda: [peer(matrix) for matrix in matrices],
            "syrk": lambda: [peer(matrix, syrk=True) for matrix in matrices],
            "batched": lambda: peer(matrices),
        }
    )
    left, right = (torch.linalg.qr(torch.randn(size, rows, device="cuda")).Q for size in (rows, columns))
    decaying = (left.double() / torch.arange(1, rows + 1, device="cuda") @ right.double().T).float()
    exact, ours = in_fp64(decaying), times.pop("ours")
    return {
        "matrices": f"{count} of {rows} x {columns}",
        "ours, ms": ours,
        **times,
        "speed-up": min(times.values()) / ours,
        "over FLOP floor": ours / (count * flops(Matrix(rows, columns)) / ceiling / 1e9),
        "error": relative_error(newton_schulz(decaying), exact),
        "peer's error": relative_error(peer(decaying), exact),
    }


if __name__ == "__main__":
    report = Report(arguments(__doc__).json)
    torch.set_float32_matmul_precision("medium")  # the peer then iterates in bf16, its fastest
    keep_large_tiles()
    ceiling = ceiling_tflops()
    report.add("The card's ceiling", [{"bf16 TFLOP/s": ceiling}])
    report.add("Newton-Schulz", [measure(*shape, ceiling) for shape in SHAPES])
