"""The routed rows of experts, against loops in Python; and the router's logits."""

import sys

import pytest
import torch

from tests.compare import assert_close, relative_error
from tests.runs import SMALL, gradients
from yunmo_megatron.fused import router as fused_router
from yunmo_megatron.fused.router import router_logits
from yunmo_megatron.fused.routing import route_arrivals, route_tokens


@pytest.mark.parametrize("seed", range(20))
def test_tokens_are_sorted_by_expert_with_their_weights(seed):
    torch.manual_seed(seed)
    tokens, experts = int(torch.randint(1, 30, ())), int(torch.randint(2, 7, ()))
    weights = torch.rand(tokens, experts)
    chosen = torch.zeros(tokens, experts, dtype=torch.bool).scatter_(1, weights.topk(2).indices, True)
    chosen &= (torch.rand(experts) < 0.7) & (torch.rand(tokens, 1) < 0.9)
    (ends, sources, _), factors = route_tokens(chosen, weights, 2)
    pairs = [(token, expert) for expert in range(experts) for token in range(tokens) if chosen[token, expert]]
    assert ends.tolist() == chosen.sum(0).cumsum(0).tolist()
    assert sources.tolist() == [token for token, _ in pairs] + [tokens] * (2 * tokens - len(pairs))
    assert factors[: len(pairs)].tolist() == [weights[pair].item() for pair in pairs]


@pytest.mark.parametrize("seed", range(20))
def test_arrivals_are_sorted_by_expert_and_then_by_rank(seed):
    torch.manual_seed(seed)
    counts = torch.randint(0, 4, torch.randint(1, 5, (2,)).tolist())
    owners = [expert for row in counts.tolist() for expert, count in enumerate(row) for _ in range(count)]
    weights, order = torch.rand(len(owners)), sorted(range(len(owners)), key=owners.__getitem__)
    (ends, sources, _), factors = route_arrivals(counts, weights)
    assert ends.tolist() == counts.sum(0).cumsum(0).tolist()
    assert sources.tolist() == order and factors.equal(weights[order])


def test_a_routers_logits_and_gradients_are_as_near_fp64s_as_their_types_allow():
    x, weight, dlogits = torch.randn(50, 2, 64).bfloat16(), torch.randn(6, 64).bfloat16(), torch.randn(50, 2, 6)
    results = []
    for function, dtype in ((router_logits, None), (torch.nn.functional.linear, torch.float64)):
        leaves = [tensor.to(dtype, copy=True).requires_grad_() for tensor in (x, weight)]
        logits = function(*leaves)
        results.append([logits, *torch.autograd.grad(logits, leaves, dlogits.to(logits))])
    assert results[0][0].dtype == torch.float32 and relative_error(results[0][0], results[1][0]) < 1e-6
    for found, exact in zip(results[0][1:], results[1][1:], strict=True):
        assert relative_error(found, exact) < 1.02 * relative_error(exact.bfloat16(), exact)


def with_the_router():
    """As `fused-ops` does on a GPU."""
    from yunmo_patches import attention_init
    from yunmo_patches.fused_ops import router

    attention_init.patch.include(router.changes)
    fused_router.router_logits = lambda *given: (
        print("routed", file=sys.__stdout__, flush=True) or router_logits(*given)
    )


def test_megatrons_router_takes_it(start):
    flags = f"--recipe tiny-moe {SMALL} --bf16 --moe-router-dtype fp32"
    run, actual = gradients(flags, start("--recipe tiny-moe"), prepare=with_the_router)
    assert "routed" in run.output + run.log
    assert_close(actual, gradients(flags, start("--recipe tiny-moe"))[1], 2e-2)
