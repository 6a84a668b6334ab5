"""Compile the kernels of KDA and of experts for Hopper, as `tests.kernels.compiling` does the others."""

from unittest import mock

import torch

from tests.kda.kernel_cases import Problem, ours
from tests.kernels.compiling import main, zeros
from yunmo_megatron.fused.routing import route_tokens
from yunmo_megatron.hopper import experts


def launch():
    Problem("cpu", [6400], 1).results(ours)
    weights = [list(zeros(2, *shape).requires_grad_().clone()) for shape in ((512, 256), (256, 256))]
    routing, factors = route_tokens(torch.ones(128, 2, dtype=torch.bool), torch.ones(128, 2), 2)
    with mock.patch.object(experts, "add_rows"):  # compiled with the others
        experts.swiglu_experts(zeros(128, 256).requires_grad_(), factors, *weights, routing).sum().backward()


if __name__ == "__main__":
    main(launch)
