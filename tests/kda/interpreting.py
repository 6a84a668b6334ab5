"""Run our KDA kernels under Triton's interpreter: `TRITON_INTERPRET=1 python -m tests.kda.interpreting`."""

import torch

import tests.kernels.gluon_interpreter  # noqa: F401
from tests.kda import kernel_cases as cases
from tests.kda.kernel_cases import Problem
from tests.kernels.interpreter import mend_the_interpreter
from yunmo_megatron.kda.chunks import operator, plan


def main():
    mend_the_interpreter()
    torch.use_deterministic_algorithms(True)  # `empty` then gives NaN, which shows a read of what nothing wrote
    operator._multiprocessors, plan.SHORTEST_PIECE = lambda device: 6, 1  # so that short documents are cut
    cases.check_convolution("cpu", [1, 2, 65, 3, 130, 64], 24)
    cases.check_gated_norm("cpu", 300, 128)
    for decay in ("near 0", "near -20", "0 to -60"):
        Problem("cpu", [100], 1, decay).check()
    Problem("cpu", [1, 0, 310, 20], 1, "near 0").check()
    (errors,) = Problem("cpu", [1] * 4, 1).errors(cases.ours)
    assert errors["dv"] < 2.7e-3, "two roundings to bf16 make 2.4e-3; rounding the final state's gradient makes 2.9e-3"
    Problem("cpu", [30], 2, "about -1", batch=2, widths=(64, 128), state_v_first=True, lower_bound=-5.0).check()
    Problem("cpu", [70], 2, widths=(64, 256)).check()
    Problem("cpu", [70], 1, widths=(64, 64), use_gate_in_kernel=False).check()
    Problem("cpu", [70], 1, use_beta_sigmoid_in_kernel=True, allow_neg_eigval=True).check_direct_gradients()


if __name__ == "__main__":
    main()
