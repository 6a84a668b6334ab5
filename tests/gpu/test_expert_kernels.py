"""The experts' grouped products for Hopper against a loop in fp64."""

import pytest
import torch
import torch.nn.functional as F

from tests.compare import assert_close
from tests.gpu.test_kda_kernels import on_hopper  # noqa: F401  (a fixture)
from yunmo_megatron.fused.routing import route_arrivals, route_sorted, route_tokens

pytestmark = pytest.mark.gpu
EXPERTS, HIDDEN, WIDTH = 6, 320, 192


def scattered_weights():
    """Unevenly spaced and out of order, as a distributed optimizer's buckets leave them."""
    size = 3 * HIDDEN * WIDTH
    buffer = (torch.randn(EXPERTS * (size + 640), device="cuda") / 14).bfloat16()
    parts = [buffer[place * size + 64 * place**2 :][:size].split(2 * HIDDEN * WIDTH) for place in (5, 4, 2, 3, 1, 0)]
    return [part[0].view(2 * WIDTH, HIDDEN) for part in parts] + [part[1].view(HIDDEN, WIDTH) for part in parts]


def loop(x, probs, weights, chosen):
    out = 0
    for expert in range(EXPERTS):
        gate, up = (x @ weights[expert].T).chunk(2, 1)
        out = out + (F.silu(gate) * up) @ weights[EXPERTS + expert].T * (probs * chosen)[:, expert, None]
    return out


def check(chosen, route, **options):
    from yunmo_megatron.hopper.experts import swiglu_experts

    x, dout = torch.randn(2, len(chosen), HIDDEN, device="cuda").bfloat16()
    inputs, results = [x, torch.rand(chosen.shape, device="cuda"), *scattered_weights()], []
    for exact in (False, False, True):
        x, probs, *weights = leaves = [(t.double() if exact else t).detach().requires_grad_() for t in inputs]
        if exact:
            out = loop(x, probs, weights, chosen)
        else:
            routing, factors = route(probs)
            out = swiglu_experts(x, factors, weights[:EXPERTS], weights[EXPERTS:], routing, **options)
        dx, dprobs, *dweights = torch.autograd.grad(out, leaves, dout.to(out))
        results.append([out, dx, dprobs, torch.stack(dweights[:EXPERTS]), torch.stack(dweights[EXPERTS:])])
    torch.testing.assert_close(results[0], results[1], rtol=0, atol=0)
    assert_close(results[0], results[2], 1e-2)


@pytest.mark.parametrize("options", [{}, {"chunk_rows": 9000}, {"chunk_rows": 9000, "replay": True}], ids=str)
def test_tokens_with_empty_and_lopsided_experts(options):
    """Some tokens choose fewer than three, or none."""
    chosen = torch.rand(20_000, EXPERTS, device="cuda") < torch.tensor([0, 0.9, 1e-4, 0, 0.3, 0], device="cuda")
    check(chosen, lambda probs: route_tokens(chosen, probs, 3), **options)


@pytest.mark.parametrize("options", [{}, {"chunk_rows": 300, "replay": True}], ids=str)
@pytest.mark.parametrize("ranks", [1, 3])
def test_rows_as_they_arrive(ranks, options):
    counts = torch.tensor([[128, 0, 1, 700, 0, 127], [0, 0, 0, 0, 0, 0], [5, 0, 300, 129, 0, 0]])[:ranks]
    owner = torch.arange(EXPERTS).repeat(ranks).repeat_interleave(counts.flatten()).cuda()

    def route(probs):
        own = probs.gather(1, owner[:, None])[:, 0]
        return route_arrivals(counts, own) if ranks > 1 else (route_sorted(counts[0], own.device), own)

    check(F.one_hot(owner, EXPERTS).bool(), route, **options)
