"""The routed rows of experts, against loops in Python; and the router's logits."""

import sys

import pytest
import torch

from tests.compare import assert_close, relative_error
from tests.runs import SMALL, tensors, train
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


def first_step(flags, folder, prepare=None):
    """What the ranks printed, and Adam's first moments, which are multiples of the gradients."""
    model = "--recipe tiny-dense --num-layers 2 --num-experts 4 --moe-ffn-hidden-size 64 --init-method-std 0.08"
    run = train(f"{model} {SMALL} --seq-length 32 --train-iters 1 --save {folder} {flags}", prepare=prepare)
    return run.output + run.log, tensors(folder, "optimizer.state.exp_avg.")


def test_megatrons_router_takes_it(tmp_path):
    flags = "--bf16 --moe-router-dtype fp32"
    printed, actual = first_step(flags, tmp_path / "ours", with_the_router)
    assert "routed" in printed
    assert_close(actual, first_step(flags, tmp_path / "stock")[1], 2e-2)


def with_some_experts_frozen_late():
    """After the optimizer is built, so that they keep their `main_grad`: one expert, and a layer's second matrices."""
    from megatron.core.transformer.moe.moe_layer import MoELayer

    stock = MoELayer.forward

    def forward(layer, *args, **kwargs):
        experts = layer.experts.local_experts
        for module in (experts[1], *(expert.linear_fc2 for expert in experts if layer.layer_number == 2)):
            module.requires_grad_(False)
        return stock(layer, *args, **kwargs)

    MoELayer.forward = forward


def with_experts_in_products():
    """As `fused-ops` does on Hopper, but in fp32 and with plain PyTorch for the kernels."""
    from tests.fused import plain_products
    from yunmo_patches import attention_init, fused_ops

    attention_init.patch.options |= fused_ops.patch.options
    attention_init.patch.include(fused_ops.experts.changes, fused_ops.weight_gradients.changes)
    plain_products.install()
    with_some_experts_frozen_late()


def test_megatrons_expert_layer_runs_in_the_products_and_leaves_frozen_experts_alone(tmp_path):
    chunks = "--set engine.feed_forward_chunk_tokens=50 --set engine.feed_forward_serial_backward=true"
    printed, actual = first_step(chunks, tmp_path / "ours", with_experts_in_products)
    assert "gathered inside the products" in " ".join(printed.replace("│", " ").split())
    assert_close(actual, first_step("", tmp_path / "stock", with_some_experts_frozen_late)[1], 1e-5)
