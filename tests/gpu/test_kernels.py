"""The libraries on the GPU's kernels, against fp64 and FLA."""

import random
from functools import partial

import pytest
import torch

import yunmo_megatron
from tests import oracles
from tests.attention import cases as attention
from tests.compare import assert_close, random_lengths, with_gradients
from tests.fused import cases as fused
from tests.kda import cases as kda
from tests.memory.cases import check_loss
from tests.memory.test_chunks_and_replay import check_dropout_in_chunks
from tests.optim.cases import check_sharded
from tests.ranks import on_ranks
from yunmo_megatron.attention import Documents, FusedAttention
from yunmo_megatron.kda import serial_chunk_kda
from yunmo_megatron.kda.layer import KdaLayer, KdaWeights
from yunmo_megatron.memory import HostOffload, checkpoint
from yunmo_megatron.optim import newton_schulz

pytestmark = pytest.mark.gpu


@pytest.fixture(autouse=True)
def presets():
    with yunmo_megatron.apply("kernel-presets", defaults=False):
        yield
    torch.cuda.empty_cache()


@pytest.mark.parametrize("form", attention.FORMS)
def test_attention(form):
    attention.check_alone(form, 384, 2, None, "cuda")
    for lengths in ([128] * 3, random_lengths(random.Random(0), 500), [3, 4200, 70, 1, 4100]):
        attention.check_alone(form, sum(lengths), 1, lengths, "cuda")


def test_a_ragged_unmasked_block_runs_mostly_on_cudnn():
    attention.check_rectangles(None, 12_400, 4200, "cuda")


@pytest.mark.parametrize("form", ["grouped", "mla"])
def test_a_document_by_segments(form):
    attention.check_by_segments(form, 2100, 256, "cuda")


@pytest.mark.parametrize(
    "check",
    [
        fused.check_rotary,
        partial(fused.check_norm, 2051),
        fused.check_experts,
        fused.check_muon_kernels,
        fused.check_max_logits_kernel,
    ],
)
def test_fused_operators(check):
    check("cuda")


def test_torch_compile_follows_rotary_in_one_graph():
    from yunmo_megatron.fused.rotary import rotate

    x, angles = torch.randn(16, 2, 4, 64, device="cuda"), torch.randn(16, 32, device="cuda").repeat(1, 2)
    turns = rotate, torch.compile(rotate, backend="aot_eager", fullgraph=True)
    assert_close(*(with_gradients(partial(turn, angles=angles), x) for turn in turns), 1e-6)


@pytest.mark.parametrize("backend", ["liger", "pytorch"])
@pytest.mark.parametrize("z_loss", [0.0, 0.05])
def test_the_loss(backend, z_loss):
    check_loss(backend, "cuda", z_loss)


def test_newton_schulz_on_a_decaying_spectrum():
    for rows, columns in ((1024, 1024), (1024, 4096), (2304, 1024), (520, 1000), (33, 77)):
        size = min(rows, columns)
        u, v = (torch.linalg.qr(torch.randn(n, size, device="cuda")).Q for n in (rows, columns))
        matrix = u / torch.arange(1, size + 1, device="cuda") @ v.T
        assert_close(newton_schulz(matrix), oracles.newton_schulz(matrix), 1e-2)


@pytest.mark.parametrize("lengths", [None, [130, 1, 2, 300, 67]], ids=["batch", "packed"])
def test_serial_kda_is_flas_and_the_recurrence(lengths):
    from fla.ops.kda import chunk_kda

    tensors = kda.kernel_inputs(1 if lengths else 2, 500, 4, 128, len(lengths) if lengths else None, "cuda")
    packing = {"cu_seqlens": Documents.from_lengths(lengths).cu_seqlens("cuda")} if lengths else {}
    actual = with_gradients(kda.call(serial_chunk_kda, segment_size=128, **packing), *tensors)
    assert_close(actual, with_gradients(kda.call(chunk_kda, **packing), *tensors), 5e-3)
    assert_close(actual, with_gradients(kda.oracle(lengths), *tensors), 2e-2)


@pytest.mark.parametrize(
    "options",
    [
        {"state_v_first": True, "scale": 0.3},
        kda.IN_KERNEL | {"safe_gate": True, "lower_bound": -5.0, "allow_neg_eigval": True},
    ],
    ids=["prepared", "bounded"],
)
def test_serial_kda_follows_flas_options(options):
    from fla.ops.kda import chunk_kda

    q, k, v, g, beta, *weights, _ = kda.kernel_inputs(1, 300, 4, 128, device="cuda")
    if "use_gate_in_kernel" not in options:
        q, k, g, beta, weights = oracles.unit(q), oracles.unit(k), -g.float().abs() / 50, beta.sigmoid(), []

    def run(kernel, result, *tensors):
        gate = dict(zip(("A_log", "dt_bias"), tensors[5:], strict=False))
        return kernel(*tensors[:5], output_final_state=result == 1, **gate, **options)[result]

    for result in (0, 1):  # the output alone, then the final state alone
        actual, expected = (
            with_gradients(partial(run, kernel, result), q, k, v, g, beta, *weights)
            for kernel in (partial(serial_chunk_kda, segment_size=128), chunk_kda)
        )
        assert_close(actual, expected, 5e-3)


@pytest.mark.parametrize("lengths", [None, [130, 1, 2, 300, 67]], ids=["batch", "packed"])
def test_the_kda_layer_whole_and_by_segments(lengths):
    tensors, documents = kda.layer_inputs(1 if lengths else 2, 500, "cuda"), lengths and Documents.from_lengths(lengths)
    expected = with_gradients(
        lambda x, *weights: oracles.kda_layer(x, weights, lengths), *(t.double() for t in tensors)
    )
    for way in (KdaLayer.__call__, partial(KdaLayer.by_segments, segment_tokens=128)):
        actual = with_gradients(
            lambda x, *w, way=way: way(KdaLayer(weights=KdaWeights(*w), norm_eps=1e-5), x, documents=documents),
            *tensors,
        )
        assert_close(actual, expected, 4e-2)


def test_packed_segments_never_wait_for_the_gpu():
    lengths = [50, 60] * 8
    tensors = kda.layer_inputs(1, sum(lengths), "cuda")

    def layer(x, *weights):
        own = KdaLayer(weights=KdaWeights(*weights), norm_eps=1e-5)
        return own.by_segments(x, 128, Documents.from_lengths(lengths))

    expected = with_gradients(layer, *tensors)
    with yunmo_megatron.apply("kda-serial", defaults=False):
        assert_close(with_gradients(layer, *tensors), expected, 1e-3)
        leaves = [t.detach().requires_grad_() for t in tensors]
        torch.cuda.set_sync_debug_mode("error")
        try:
            torch.autograd.grad(layer(*leaves).sum(), leaves)
        finally:
            torch.cuda.set_sync_debug_mode("default")


def test_a_replay_draws_the_same_dropout():
    check_dropout_in_chunks("cuda")


def test_offloaded_inputs_come_back_whole():
    offload, weight = HostOffload(), torch.randn(2048, 2048, device="cuda") / 45

    def stack(x, offloading):
        for _ in range(6):
            with offload.saving() if offloading else torch.enable_grad():
                x = checkpoint(lambda x: (x @ weight).tanh(), x)
        offload.end_of_pass()
        return x

    for _ in range(3):
        x = torch.randn(16384, 2048, device="cuda")
        assert_close(*(with_gradients(partial(stack, offloading=way), x) for way in (True, False)), 0)


def with_presets(check, *args):
    with yunmo_megatron.apply("kernel-presets", defaults=False):
        return check(*args, "cuda")


@pytest.mark.parametrize("world", [2, 4])
@pytest.mark.parametrize(
    ("check", "args"), [(attention.check_spread, (1024, 2)), (kda.check_spread, (256, 0))], ids=["attention", "kda"]
)
def test_context_parallelism_on_nccl(world, check, args):
    assert all(on_ranks(with_presets, world, check, *args, gpu=True))


def test_sharded_muon_and_the_parallel_loss_on_nccl():
    first, second = on_ranks(sharded_muon_and_loss, 2, gpu=True)
    assert first == second


def sharded_muon_and_loss():
    check_loss("liger", "cuda")
    return check_sharded("cuda")


def assert_the_far_end_is_right(function, shapes, tail):
    """`function(documents, *tensors)` on more than 2^31 elements equals its last document alone."""
    leaves = [torch.randn(shape, device="cuda", dtype=torch.bfloat16, requires_grad=True) for shape in shapes]
    assert leaves[0].numel() > 2**31
    results = []
    for tensors in (leaves, [t[-tail:].detach().clone().requires_grad_() for t in leaves]):
        out = function(Documents.from_lengths([tail] * (len(tensors[0]) // tail)), *tensors)
        results.append([t[-tail:].clone() for t in (out, *torch.autograd.grad(out, tensors, out.detach()))])
        del out
    assert_close(*results, 5e-3)


@pytest.mark.parametrize("operator", ["kda", "attention", "rotary", "norm"])
def test_more_than_2_to_the_31_elements(operator):
    from yunmo_megatron.fused.norm import BranchRMSNorm
    from yunmo_megatron.fused.rotary import rotate

    tail, tokens = 8192, 524_288 + 8192
    *_, A_log, dt_bias, _ = kda.kernel_inputs(1, 1, 32, 128, device="cuda")

    def recur(documents, x, beta):
        x, edges = x[None], documents.cu_seqlens("cuda")
        return serial_chunk_kda(
            x, x, x, x, beta[None], A_log=A_log, dt_bias=dt_bias, cu_seqlens=edges, **kda.IN_KERNEL
        )[0][0]

    angles, norm = torch.rand(tail, 64, device="cuda").repeat(1, 2), BranchRMSNorm(12_288, 1e-5).cuda().bfloat16()
    heads = [(tokens, 1, 32, 128)]
    function, shapes = {
        "kda": (recur, [(tokens, 32, 128), (tokens, 32)]),
        "attention": (lambda documents, x: FusedAttention()(x, x, x, documents=documents), heads),
        "rotary": (lambda documents, x: rotate(x, angles.repeat(len(documents), 1)), heads),
        "norm": (lambda _, x: torch.add(*norm(x)), [(22 * tail, 12_288)]),
    }[operator]
    assert_the_far_end_is_right(function, shapes, tail)
