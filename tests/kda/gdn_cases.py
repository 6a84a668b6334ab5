"""Our Gated DeltaNet kernels against fp64. As a program, with `TRITON_INTERPRET=1`, it checks them on CPU."""

import torch

from tests.kda.kernel_cases import Problem
from yunmo_megatron.kda.arguments import Call
from yunmo_megatron.kda.gdn_operator import gated_delta_rule


def problem(device, lengths, key_heads, repeats, decay, **options):
    own = Problem(device, lengths, key_heads * repeats, decay, use_gate_in_kernel=False, **options)
    own.inputs[:2] = (x[:, :, :key_heads] for x in own.inputs[:2])
    own.inputs[3] = own.inputs[3][..., 0]
    return own


def check(*arguments, kernel=lambda *tensors, **options: gated_delta_rule(Call(*tensors, **options)), **options):
    (errors,) = problem(*arguments, **options).errors(kernel)
    assert all(error < 1e-2 for error in errors.values()), errors


if __name__ == "__main__":
    from tests.kernels.interpreter import mend_the_interpreter
    from yunmo_megatron.kda.chunks import operator, plan

    mend_the_interpreter()
    torch.use_deterministic_algorithms(True)  # `empty` then gives NaN, which shows a read of what nothing wrote
    operator._multiprocessors, plan.SHORTEST_PIECE = lambda device: 6, 1  # so that short documents are cut
    torch.manual_seed(0)
    for decay in ("near 0", "about -1", "near -20", "0 to -60"):
        check("cpu", [100], 1, 1, decay)
    check("cpu", [1, 0, 310, 20], 1, 1, "near 0")
    check("cpu", [70], 2, 2, "mild", batch=2, widths=(64, 128), state_v_first=True, alike=3)
