"""The library on a CPU, against the definition of FP8 in `oracle`."""

import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.compare import assert_close, relative_error, with_gradients
from tests.fp8 import cases, oracle
from tests.ranks import on_ranks
from yunmo_megatron import fp8
from yunmo_megatron.fp8 import output_layer, reference
from yunmo_megatron.fp8.norm import DeferringRMSNorm
from yunmo_megatron.fp8.routed import routed_experts
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Matrices
from yunmo_megatron.fused.routing import route_arrivals, route_tokens
from yunmo_megatron.memory import checkpoint, chunked_forward, linear_cross_entropy

recipes = pytest.mark.parametrize("recipe", cases.RECIPES)
CPU = torch.device("cpu")


def doubled(tensors):
    return [x.double() for x in tensors]


@pytest.mark.parametrize(("form", "granularity"), cases.SCALINGS)
def test_rounding_is_that_of_the_definition(form, granularity):
    name, block = str(form.dtype)[13:17], {"tensor": None, "vector": (1, 128), "square": (128, 128)}[granularity]
    for x in (x for x, counts in cases.hard_matrices() if len(counts) == 1):
        x = x.masked_fill(x.abs() < 1e-30, 0)  # below the lowest scale
        quantized = reference.quantize(Matrices([x]), cases.request(Rows.equal(1, len(x), CPU), form, granularity, CPU))
        for operand, matrix in zip(quantized, (x, x.T), strict=True):
            values = reference.dequantize(operand)
            assert torch.equal(values[: len(matrix), : matrix.shape[1]].double(), oracle.rounded(matrix, name, block))
            assert values.count_nonzero() == values[: len(matrix), : matrix.shape[1]].count_nonzero()


def test_non_finite_values_survive():
    cases.check_non_finite_values_survive(reference)


@recipes
@pytest.mark.parametrize("shape", [(150, 200, 136), (256, 128, 256), (1, 3, 5)])
def test_a_linear_layer_and_its_gradients(recipe, shape):
    tokens, inner, outer = shape
    inputs = torch.randn(tokens, inner) * torch.randn(tokens, 1).mul(3).exp(), torch.randn(outer, inner)
    actual = with_gradients(lambda x, weight: fp8.linear(x, weight, cases.quantizer_of(recipe)), *inputs)
    assert_close(actual, with_gradients(lambda x, w: oracle.Linear.apply(x, w, recipe), *doubled(inputs)), 1e-6)
    assert 0.005 < relative_error(actual[0], F.linear(*inputs)) < 0.08


@recipes
def test_experts_and_blocks_and_their_gradients(recipe):
    """Only underflow depends on whether experts share a scale, and these values are too even for much of that."""
    experts, inputs = cases.operation("experts")

    def one_by_one(block):
        def run(x, factors, *weights):
            parts = zip(
                x.split([0, 131, 5, 0]), weights[::2], weights[1::2], factors.split([0, 131, 5, 0]), strict=True
            )
            return torch.cat([block(*part) for part in parts])

        return run

    expected = with_gradients(one_by_one(lambda *part: oracle.swiglu(*part, recipe)), *doubled(inputs))
    quantizer = cases.quantizer_of(recipe)
    blocks = one_by_one(
        lambda x, first, second, factors: fp8.swiglu_block(x, first, second, quantizer, factors=factors)
    )
    assert_close(with_gradients(blocks, *inputs), expected, 1e-3)
    assert_close(with_gradients(lambda *tensors: experts(quantizer, *tensors), *inputs), expected, 5e-3)


@recipes
@pytest.mark.parametrize("chunk_tokens", [32, 70])
def test_the_output_layer(recipe, chunk_tokens, monkeypatch):
    monkeypatch.setattr(output_layer, "_STRIP_TOKENS", 24)
    x, weight, labels = torch.randn(70, 40), torch.randn(300, 40) / 6, torch.randint(300, (70,))
    products = output_layer.Fp8OutputProducts(cases.quantizer_of(recipe))
    actual = with_gradients(
        lambda *both: linear_cross_entropy(*both, labels, chunk_tokens=chunk_tokens, products=products), x, weight
    )
    exact = with_gradients(lambda *both: F.cross_entropy(F.linear(*both), labels, reduction="none"), x, weight)
    rounded = F.cross_entropy(oracle.Linear.apply(x, weight, recipe), labels, reduction="none")
    assert_close(actual[0], rounded, 1e-4)
    assert_close(actual[1:], exact[1:], 0.06)
    assert (products.gradient_format.dtype == torch.float8_e5m2) == (recipe != "blockwise")


@recipes
@pytest.mark.parametrize("zero_centred", [False, True])
def test_a_deferred_norm_is_an_rms_norm_to_every_reader(recipe, zero_centred):
    norm = DeferringRMSNorm(40, 1e-5)
    norm.zero_centered_gamma = zero_centred
    x, scale, weight = torch.randn(30, 2, 40), torch.randn(40), torch.randn(24, 40)

    def run(read, deferred):
        def function(x, scale, weight):
            if not deferred:
                return read(F.rms_norm(x, (40,), scale + zero_centred, 1e-5), weight), x * 2
            normed, residual = torch.func.functional_call(norm, {"weight": scale}, x)
            return read(normed, weight), residual * 2

        return with_gradients(function, x, scale, weight)

    def in_fp8(normed, weight):
        return fp8.linear(normed, weight, cases.quantizer_of(recipe))[0]

    for read in (in_fp8, F.linear, lambda n, w: in_fp8(n[3:9], w), lambda n, w: in_fp8(n.mul_(2), w)):
        assert_close(run(read, True), run(read, False), 1e-5)


@recipes
def test_history_and_replays_change_no_bit(recipe):
    block, inputs = cases.operation("block")
    quantizer, module = cases.quantizer_of(recipe), torch.nn.Identity()
    expected = with_gradients(lambda *tensors: block(cases.quantizer_of(recipe), *tensors), *inputs)

    def replayed(x, *weights):
        out = checkpoint(block, quantizer, x, *weights)
        block(quantizer, 1e4 * x.detach(), *weights)  # another micro-batch, before the backward pass
        return out

    assert_close(with_gradients(replayed, *inputs), expected, 0)
    by_chunks = [
        with_gradients(
            lambda x, serial=serial: chunked_forward(
                module, [x], 16, serial_backward=serial, forward=lambda _, part: block(quantizer, part, *inputs[1:])
            ),
            inputs[0],
        )
        for serial in (False, True)
    ]
    assert_close(*by_chunks, 0)


def test_weights_are_quantized_once_only_while_they_are_promised_to_be_constant():
    quantizer, x, weight = fp8.Quantizer(), torch.randn(4, 8), torch.randn(8, 8)
    with quantizer.constant_weights():
        assert quantizer.weights([weight], 1) is quantizer.weights([weight.detach()], 1)
        (before,) = fp8.linear(x, weight, quantizer)
    weight.data.mul_(4)
    assert torch.equal(fp8.linear(x, weight, quantizer)[0], 4 * before)


def test_the_cache_follows_a_weight_that_a_hook_changes_or_an_adapter_computes():
    quantizer, x, weight = fp8.Quantizer(), torch.randn(4, 8), torch.randn(8, 8)
    with quantizer.constant_weights():
        (before,) = fp8.linear(x, weight, quantizer)
        assert torch.equal(fp8.linear(x, weight.mul_(4), quantizer)[0], 4 * before)
        for factor in (2, 4, 8):  # each is likely to get the address of the one before
            assert torch.equal(fp8.linear(x, factor * weight, quantizer)[0], 4 * factor * before)
        kept, passing = weakref.ref(quantizer.weights([weight.detach()], 1).plain.data), 2 * weight
        dropped = weakref.ref(quantizer.weights([passing], 1).plain.data)
        del passing
        assert kept() is not None and dropped() is None
    assert kept() is None


@pytest.mark.parametrize("recipe", cases.RECIPES)
@pytest.mark.parametrize("route", ["tokens", "tokens, replayed", "arrivals"])
@pytest.mark.parametrize("frozen", [(), (0,), (0, 1)], ids=str)
def test_unsorted_rows_give_what_sorting_them_does(recipe, route, frozen):
    """Some tokens choose no expert, and one expert has no token. Either projection may be frozen."""
    _, (x, probs, *weights) = cases.operation("routed")
    chosen, counts = (
        torch.rand(probs.shape) < torch.tensor([0.02, 0.9, 0, 0.3]),
        torch.tensor([[3, 100, 0, 9], [20, 1, 0, 7]]),
    )
    quantizer, trained = cases.quantizer_of(recipe), [i for i in range(len(weights)) if i % 2 not in frozen]

    def run(experts, x, probs, *leaves):
        own = [dict(zip(trained, leaves, strict=True)).get(i, weight) for i, weight in enumerate(weights)]
        routing, factors = (
            route_arrivals(counts, probs[:, 0]) if route == "arrivals" else route_tokens(chosen, probs, 3)
        )
        return experts(x, factors, own[::2], own[1::2], routing, quantizer)

    def sorting(x, factors, first, second, routing, quantizer):
        sources, sizes = routing.sources[: routing.ends[-1]], routing.ends.diff(prepend=torch.zeros(1).int())
        out = fp8.swiglu_experts(x[sources], first, second, sizes, quantizer, factors=factors[: len(sources)])
        return torch.zeros_like(x).index_add(0, sources, out)

    inputs, unsorted = (x, probs, *(weights[i] for i in trained)), partial(routed_experts, replay="replay" in route)
    assert_close(with_gradients(partial(run, unsorted), *inputs), with_gradients(partial(run, sorting), *inputs), 1e-6)


def test_a_frozen_expert_that_still_has_a_main_grad_gets_nothing():
    _, (x, factors, *weights) = cases.operation("experts")
    for index, weight in enumerate(weights):
        weight.requires_grad_(index != 2).main_grad = torch.zeros_like(weight)
    arguments = x.requires_grad_(), weights[::2], weights[1::2], torch.tensor([0, 131, 5, 0]), fp8.Quantizer()
    fp8.swiglu_experts(*arguments, factors=factors, notify=False).sum().backward()
    assert [bool(weight.main_grad.any()) for weight in weights[2:6]] == [False, True, True, True]


def test_two_sets_of_experts_that_begin_alike_keep_their_own_weights():
    quantizer, x, counts = fp8.Quantizer(), torch.randn(4, 8), torch.tensor([2, 2])
    firsts, seconds = list(torch.randn(3, 16, 8)), list(torch.randn(3, 8, 8))
    with quantizer.constant_weights():
        fp8.swiglu_experts(x, firsts[:2], seconds[:2], counts, quantizer)
        cached = fp8.swiglu_experts(x, firsts[::2], seconds[::2], counts, quantizer)
    assert torch.equal(cached, fp8.swiglu_experts(x, firsts[::2], seconds[::2], counts, quantizer))


def test_training_can_follow_an_evaluation_in_inference_mode():
    block, inputs = cases.operation("block")
    used = fp8.Quantizer()
    with torch.inference_mode():
        expected = block(used, *inputs)
    assert torch.equal(block(used, *inputs), expected) and used.take_statistics(CPU)["underflow"] < 0.01


def test_statistics():
    quantizer, weight = fp8.Quantizer(), torch.ones(2, 4)
    fp8.linear(torch.ones(2, 4), weight, quantizer)
    quantizer.take_statistics(CPU)
    fp8.linear(torch.tensor([[1e3, 1e-9, 1e-9, 0], [1, 1, 1, 1]]), weight, quantizer)
    found = {name: float(value) for name, value in quantizer.take_statistics(CPU).items()}
    assert found == pytest.approx({"underflow": 2 / 15, "overflow": 1 / 2, "requantized": 1 / 2})


def _across_ranks(recipe, tokens):
    torch.manual_seed(0)
    group, rank = dist.group.WORLD, dist.get_rank()
    x, gate_and_up, down, dout = (torch.randn(shape) for shape in ((tokens, 2, 40), (2, 256, 40), (40, 256), (1, 40)))
    x[: tokens // 2] *= 30  # the ranks' own maxima differ
    dout = dout * x.flip(0)

    def run(x, gate_and_up, down, dout, exchange):
        leaves = [tensor.clone().requires_grad_() for tensor in (x, gate_and_up, down)]
        out = fp8.swiglu_block(
            leaves[0], leaves[1].flatten(0, 1), leaves[2], cases.quantizer_of(recipe), exchange=exchange
        )
        return [out, *torch.autograd.grad(out, leaves, dout)]

    def share(x, gate_and_up, down, *more):
        tokens = [tensor.chunk(2)[rank] for tensor in (x, *more)]
        return tokens[0], gate_and_up.chunk(2, 1)[rank], down.chunk(2, 1)[rank], *tokens[1:]

    with torch.profiler.profile(record_shapes=True) as profile:
        actual = run(*share(x, gate_and_up, down, dout), fp8.Exchange(gather_input=group, scatter_output=group))
    events = profile.profiler.kineto_results.events()
    gathered = {event.dtypes()[0] for event in events if event.name() == "c10d::_allgather_base_"}
    out, *gradients = run(x, gate_and_up, down, dout, fp8.Exchange())
    *gradients, out = share(*gradients, out)
    assert_close(actual, [out, *gradients], 5e-3)
    return gathered


@pytest.mark.parametrize(
    ("recipe", "tokens"), [("hybrid", 128), ("hybrid", 22), ("tensorwise", 22), ("blockwise", 150)]
)
def test_sequence_parallel_ranks_gather_fp8_and_match_one_rank(recipe, tokens):
    """FP8 travels in 64-bit words, and block scales in fp32."""
    assert on_ranks(_across_ranks, 2, recipe, tokens)[0] == {"long int", *["float"] * (recipe == "blockwise")}


def experts_of(shape, widths, counts, quantizer):
    firsts, seconds = [torch.ones(2 * width, 3) for width in widths], [torch.ones(3, width) for width in widths]
    return fp8.swiglu_experts(torch.ones(shape), firsts, seconds, torch.tensor(counts), quantizer)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda q: fp8.Quantizer("delayed"), "recipe must be"),
        (lambda q: fp8.Quantizer("blockwise", "e5m2"), "gradients must be e4m3"),
        (lambda q: fp8.linear(torch.ones(2, 3), torch.ones(4, 5), q), "cannot multiply"),
        (lambda q: fp8.swiglu_block(torch.ones(2, 3), torch.ones(4, 3), torch.ones(3, 4), q), "2 \\* width"),
        (lambda q: experts_of((2, 3), [4], [3], q), "do not go with"),
        (lambda q: experts_of((2, 3), [4, 4], [3, -1], q), "do not go with"),
        (lambda q: experts_of((2, 3), [4, 8], [1, 1], q), "one shape"),
        (lambda q: experts_of((2, 5, 3), [4], [2], q), "tokens, hidden"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call(fp8.Quantizer())
