import copy

import pytest
import torch

from tests import oracles
from tests.compare import assert_close
from yunmo_megatron.optim import MuonClip
from yunmo_megatron.optim.qk_clip import clip_factors


def steps(optimizer, params, gradients, **arguments):
    for step in gradients:
        for param, gradient in zip(params, step, strict=True):
            param.grad = gradient.clone()
        optimizer.step(**arguments)


@pytest.mark.parametrize("nesterov", [False, True])
def test_matrices_follow_the_formula_and_the_rest_follows_adamw(nesterov):
    params = [
        torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in [(12, 30), (7,), (9, 5), (4, 1, 3)]
    ]
    twins, gradients = copy.deepcopy(params), [[torch.randn_like(p) for p in params] for _ in range(3)]
    groups = [{"params": [params[0], params[1], params[3]]}, {"params": [params[2]], "apply_muon": False}]
    steps(MuonClip(groups, lr=0.01, nesterov=nesterov), params, gradients)
    steps(torch.optim.AdamW(twins[1:], lr=0.01, betas=(0.9, 0.95), weight_decay=0.1), twins, gradients)
    weight, momentum = twins[0].detach(), 0
    for gradient, *_ in gradients:
        momentum = 0.95 * momentum + gradient
        weight = weight - 0.01 * (
            oracles.muon_update(gradient + 0.95 * momentum if nesterov else momentum) + 0.1 * weight
        )
    assert_close(params, [weight, *twins[1:]], 1e-12)


def test_a_stack_of_matrices_is_orthogonalized_one_by_one():
    stack, gradient = torch.zeros(3, 6, 10, requires_grad=True), torch.randn(3, 6, 10)
    steps(MuonClip([{"params": [stack], "apply_muon": True}], lr=1.0), [stack], [[gradient]])
    assert_close(stack, -torch.stack([oracles.muon_update(matrix) for matrix in gradient]), 1e-4)


@pytest.mark.parametrize(
    ("logit", "enabled", "factor"),
    [
        (400.0, True, 0.5),
        (torch.tensor(400.0), True, 0.5),
        (99.0, True, 1),
        (-400.0, True, 1),
        (None, True, 1),
        (400.0, False, 1),
    ],
)
def test_a_scalar_max_logit_scales_the_marked_weights(logit, enabled, factor):
    marked, other = torch.ones(4, 4, requires_grad=True), torch.ones(4, 4, requires_grad=True)
    optimizer = MuonClip([{"params": [marked], "is_qk": True}, {"params": [other]}], lr=0.0, qk_clip_enabled=enabled)
    assert optimizer.step(lambda: 3.0, max_logits=logit) == 3.0
    assert (marked == factor).all() and (other == 1).all()


def test_no_maximum_makes_a_factor_that_is_not_finite_and_positive():
    maxima = torch.tensor([200.0, 100.0, 0.0, -5.0, -torch.inf, torch.inf, torch.nan])
    assert clip_factors(maxima, 100.0).tolist() == [0.5, 1, 1, 1, 1, 1, 1]


def test_a_reloaded_optimizer_goes_on_bit_for_bit():
    params = [torch.randn(6, 9, requires_grad=True), torch.randn(5, requires_grad=True)]
    gradients, optimizer = [[torch.randn_like(p) for p in params] for _ in range(4)], MuonClip(params)
    steps(optimizer, params, gradients[:2])
    twins = copy.deepcopy(params)
    reloaded = MuonClip(twins, momentum=0.5)
    reloaded.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    steps(optimizer, params, gradients[2:])
    steps(reloaded, twins, gradients[2:])
    assert_close(twins, params, 0)


@pytest.mark.parametrize(
    "bad", [{"lr": -1}, {"momentum": 1}, {"newton_schulz_steps": 0}, {"qk_clip_tau": 0}, {"adamw_betas": (0.9, 1)}]
)
def test_bad_arguments_are_refused(bad):
    with pytest.raises(ValueError, match=r"must be"):
        MuonClip([torch.zeros(2, 2, requires_grad=True)], **bad)


@pytest.mark.parametrize("shape", [(32, 64), (2048,)], ids=["muon", "adamw"])
def test_bf16_weights_get_their_decay_and_their_small_steps(shape):
    start, gradients = torch.randn(shape).bfloat16(), [[torch.randn(shape).bfloat16()]] * 300
    narrow, wide = start.clone().requires_grad_(), start.double().requires_grad_()
    steps(optimizer := MuonClip([narrow], lr=2e-4, weight_decay=0.5), [narrow], gradients)
    steps(MuonClip([wide], lr=2e-4, weight_decay=0.5), [wide], [[gradient.double()] for (gradient,) in gradients])
    assert_close(narrow.double() + optimizer.state[narrow]["compensation"] - start, wide - start, 3e-2)
    assert_close(narrow, wide, 2**-8)
