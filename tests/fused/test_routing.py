"""The routed rows of experts, against loops in Python."""

import pytest
import torch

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
