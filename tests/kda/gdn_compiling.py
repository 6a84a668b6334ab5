"""Compile Gated DeltaNet's kernels for a Hopper GPU that need not be there, as `tests.kernels.compiling` does."""

import triton

from tests.kda.gdn_cases import problem
from tests.kernels.compiling import main
from yunmo_megatron.kda.arguments import Call
from yunmo_megatron.kda.gdn_operator import gated_delta_rule


def launch():
    compile_only = triton.JITFunction.run
    triton.JITFunction.run = lambda self, *args, **options: (
        self.__name__.startswith("gdn_") and compile_only(self, *args, **options)
    )
    problem("cpu", [128], 2, 2, "mild").results(lambda *tensors, **options: gated_delta_rule(Call(*tensors, **options)))


if __name__ == "__main__":
    main(launch)
