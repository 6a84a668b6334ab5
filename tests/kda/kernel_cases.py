"""Checks of our KDA kernels against fp64 that serve on a GPU and under Triton's interpreter."""

from functools import partial
from itertools import accumulate

import torch

from tests.compare import relative_error
from yunmo_megatron.kda import reference, reference_chunk_kda
from yunmo_megatron.kda.arguments import Call
from yunmo_megatron.kda.chunks.convolution import convolve
from yunmo_megatron.kda.chunks.gated_norm import gated_norm
from yunmo_megatron.kda.chunks.operator import delta_rule, delta_rule_gradients

NAMES = "out", "final", "dq", "dk", "dv", "dg", "dbeta", "dinitial", "dA_log", "ddt_bias"
DECAYS = {"near 0": (-14, 1), "mild": (-4, 1), "about -1": (1, 1), "near -20": (20, 1), "0 to -60": (0, 20)}
"""The mean and the spread of what the softplus gets."""


def ours(*tensors, **options):
    return delta_rule(Call(*tensors, **options))


class Problem:
    """Seeded inputs, with gradients for the output and the final states."""

    def __init__(self, device, lengths, heads, decay="mild", batch=1, widths=(128, 128), alike=0, **options):
        generator, (bias, spread) = torch.Generator().manual_seed(sum(lengths)), DECAYS[decay]
        normal, rows = partial(torch.randn, generator=generator), (batch, sum(lengths), heads)
        keys, values = widths
        state = batch * len(lengths), heads, *(widths[::-1] if options.get("state_v_first") else widths)
        q, k = (normal(*rows, keys) + alike * normal(keys) for _ in range(2))
        narrow = q, k, normal(*rows, values), spread * normal(*rows, keys)
        beta = normal(rows) if options.get("use_beta_sigmoid_in_kernel") else normal(rows).sigmoid()
        wide = beta, 0.1 * normal(state), 0.1 * normal(heads), normal(heads * keys) + bias
        self.inputs = [x.to(device, torch.bfloat16) for x in narrow] + [x.to(device) for x in wide]
        self.dresults = [normal(*rows, values).to(device, torch.bfloat16), 0.1 * normal(state).to(device)]
        self.options = {"use_qk_l2norm_in_kernel": True, "use_gate_in_kernel": True} | options
        if not self.options["use_gate_in_kernel"]:
            self.inputs[3] = -torch.nn.functional.softplus(self.inputs[3].float() + bias)
        if len(lengths) > 1:
            self.options["cu_seqlens"] = torch.tensor([0, *accumulate(lengths)], dtype=torch.int32, device=device)

    def _arguments(self, tensors):
        return dict(zip(("initial_state", "A_log", "dt_bias"), tensors[5:], strict=True)) | self.options

    def results(self, kernel, dtype=None):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in self.inputs]
        results = kernel(*leaves[:5], output_final_state=True, **self._arguments(leaves))
        dresults = [given.to(result) for given, result in zip(self.dresults, results, strict=True)]
        gradients = torch.autograd.grad(results, leaves, dresults, allow_unused=True)
        return {name: x for name, x in zip(NAMES, (*results, *gradients), strict=True) if x is not None}

    def errors(self, *kernels):
        """For each kernel, each result's relative error against fp64."""
        exact = self.results(reference_chunk_kda, torch.float64)
        found = [self.results(kernel) for kernel in kernels]
        return [{name: relative_error(results[name], exact[name]) for name in exact} for results in found]

    def check(self):
        """`dA_log` is one sum for each head, whose terms mostly cancel."""
        (errors,) = self.errors(ours)
        assert all(error < (5e-2 if name == "dA_log" else 8e-3) for name, error in errors.items()), errors

    def check_direct_gradients(self):
        into = [torch.empty_like(x) for x in self.inputs[:3]] + [None, None]
        direct = delta_rule_gradients(Call(*self.inputs[:5], **self._arguments(self.inputs)), *self.dresults, into)
        assert direct[0] is into[0]
        torch.testing.assert_close(direct, list(self.results(ours).values())[2:], rtol=1e-5, atol=1e-6)


def check_against(kernel, oracle, *inputs):
    results = []
    for function, dtype in ((kernel, None), (oracle, torch.float64)):
        leaves = [x.to(dtype, copy=True).requires_grad_() for x in inputs]
        out = function(*leaves)
        dout = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).bfloat16().to(out)
        results.append([out, *torch.autograd.grad(out, leaves, dout)])
    errors = [relative_error(*pair) for pair in zip(*results, strict=True)]
    assert all(error < 3e-3 for error in errors), errors


def check_convolution(device, lengths, channels):
    bounds = (0, *accumulate(lengths))
    x, weight = (torch.randn(shape).to(device, torch.bfloat16) for shape in ((bounds[-1], channels), (channels, 4)))
    packing = {"activation": "silu", "cu_seqlens": torch.tensor(bounds, device=device)}
    check_against(
        partial(convolve, bounds=bounds), lambda x, w: reference.causal_conv1d(x[None], w, **packing)[0][0], x, weight
    )


def check_gated_norm(device, rows, width):
    x, gate = (3 * torch.randn(2, rows, width)).to(device, torch.bfloat16)
    oracle = partial(reference.rms_norm_gated, activation="sigmoid", eps=1e-5)
    check_against(partial(gated_norm, eps=1e-5), oracle, x, gate, torch.randn(width).to(x))


def check_a_nan_comes_through(device):
    for index in range(5):
        problem = Problem(device, [70], 1)
        problem.inputs[index][0, 3, 0] = torch.nan
        assert problem.results(ours)["out"][0, 3].isnan().any(), index
