"""Our KDA kernels against fp64, and their errors against FLA's. Run with -s to see both."""

import math
import subprocess
import sys

import pytest
import torch

import yunmo_megatron
from tests.kda import kernel_cases as cases
from tests.kda.kernel_cases import DECAYS, Problem, ours
from yunmo_megatron import hopper

pytestmark = pytest.mark.gpu
BUSY = "import torch\nx = torch.ones(2048, 2048, device='cuda')\nprint(flush=True)\nwhile True: (x @ x).sum().item()"


@pytest.fixture(autouse=True)
def on_hopper():
    if reason := hopper.obstacle(torch.device("cuda"), torch.bfloat16):
        pytest.skip(reason)


@pytest.mark.parametrize(
    ("decay", "lengths", "options"),
    [
        *((decay, [2048], {}) for decay in DECAYS),
        ("mild", [2048], {"alike": 3}),
        *((decay, [1, 1, 700, 1, 63, 64, 65, 1, 1152], {}) for decay in ("near 0", "near -20")),
        ("mild", [1] * 64, {}),
    ],
)
def test_errors_are_no_larger_than_flas(decay, lengths, options):
    own, flas = errors_beside_flas(decay, lengths, **options)
    assert not [name for name in own if not own[name] <= flas[name]]


def test_errors_are_no_larger_than_flas_where_a_sequence_is_cut():
    """`dA_log` is 16 sums whose terms mostly cancel, so its error varies twofold between draws. Four are pooled."""
    draws = [errors_beside_flas("near 0", [length]) for length in range(8000, 8004)]
    pooled = [math.hypot(*(errors.pop("dA_log") for errors in side)) for side in zip(*draws, strict=True)]
    assert pooled[0] <= pooled[1]
    assert not [name for own, flas in draws for name in own if not own[name] <= flas[name]]


def errors_beside_flas(decay, lengths, **options):
    from fla.ops.kda import chunk_kda

    with yunmo_megatron.apply("kernel-presets", defaults=False):
        own, flas = Problem("cuda", lengths, 16, decay, **options).errors(ours, chunk_kda)
    print(decay, len(lengths), options, *(f"{name} {own[name]:.5f}/{flas[name]:.5f}" for name in own))
    return own, flas


@pytest.mark.parametrize(
    ("lengths", "options"),
    [
        ([1, 0, 9000, 20, 5000], {"decay": "near 0"}),
        ([300], {"batch": 3, "state_v_first": True, "lower_bound": -5.0, "decay": "about -1"}),
        ([300], {"widths": (128, 64), "use_gate_in_kernel": False}),
        ([300], {"widths": (64, 128)}),
        ([300], {"widths": (128, 256)}),
        ([300], {"widths": (64, 64), "use_gate_in_kernel": False}),
        ([300], {"use_beta_sigmoid_in_kernel": True, "allow_neg_eigval": True}),
    ],
    ids=["cut", "bounded", "narrow-values", "narrow-keys", "wide", "narrow", "beta"],
)
def test_each_form_of_call(lengths, options):
    Problem("cuda", lengths, 3, **options).check()


def test_gradients_without_a_forward_pass_are_the_same():
    Problem("cuda", [100, 9000], 3).check_direct_gradients()


def test_results_repeat_and_a_nan_comes_through():
    """Beside another process, so that the card interrupts the kernels."""
    problem = Problem("cuda", [20_000], 16, "about -1")
    expected = problem.results(ours)
    with subprocess.Popen([sys.executable, "-c", BUSY], stdout=subprocess.PIPE) as rival:
        try:
            assert rival.stdout.readline()
            for _ in range(100):
                torch.testing.assert_close(problem.results(ours), expected, rtol=0, atol=0)
        finally:
            rival.kill()
    cases.check_a_nan_comes_through("cuda")


def test_convolution_and_gated_norm():
    cases.check_convolution("cuda", [1, 2, 65, 3, 1300, 64], 1152)
    cases.check_gated_norm("cuda", 3001, 128)


def test_more_than_2_to_the_31_elements():
    """Every sample is the same, so the last one's results are the first one's; and those are checked alone."""
    problem = Problem("cuda", [4096], 32)
    expected, copies = problem.results(ours), 129
    problem.inputs[:6] = (x.expand(copies, *x.shape[1:]) for x in problem.inputs[:6])
    problem.dresults = [x.expand(copies, *x.shape[1:]) for x in problem.dresults]
    results = problem.results(ours)
    assert results["out"].numel() > 2**31
    for name in cases.NAMES[:8]:
        assert results[name][-1].equal(expected[name][0]), name
