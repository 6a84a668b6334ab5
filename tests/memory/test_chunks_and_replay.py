import gc
import weakref

import pytest
import torch
from torch import nn

from tests.compare import assert_close, relative_error
from yunmo_megatron.memory import HostOffload, checkpoint, chunked_forward, is_recomputing


def mlp():
    return nn.Sequential(nn.Linear(6, 20), nn.SiLU(), nn.Linear(20, 6))


def gradients(out, x, module):
    return [out, *torch.autograd.grad(out.square().sum(), [x, *module.parameters()])]


@pytest.mark.parametrize("serial", [False, True])
def test_chunks_give_the_plain_gradients_and_each_weight_gets_one(serial):
    module, x, arrivals = mlp(), torch.randn(50, 2, 6, requires_grad=True), []
    expected = gradients(module(x), x, module)
    module[0].weight.register_hook(arrivals.append)
    assert_close(gradients(chunked_forward(module, [x], 16, serial_backward=serial), x, module), expected, 1e-6)
    assert len(arrivals) == 1


@pytest.mark.parametrize("serial", [False, True])
def test_weight_gradients_are_summed_in_fp32(serial):
    """A bf16 sum of equal terms stops growing at 256 of them."""
    module, x = nn.Linear(2, 2).bfloat16(), torch.ones(1024, 2, dtype=torch.bfloat16)
    chunked_forward(module, [x], 1, serial_backward=serial).sum().backward()
    assert relative_error(module.weight.grad, torch.full((2, 2), 1024)) == 0


def test_a_layer_that_replays_itself_is_not_recomputed_as_well():
    norm, module, x, rows = nn.LayerNorm(6), mlp(), torch.randn(48, 6, requires_grad=True), []
    expected = gradients(x + module(norm(x)), x, module)
    module.register_forward_pre_hook(lambda _, args: rows.append(len(args[0])))
    out = checkpoint(lambda x: x + chunked_forward(module, [norm(x)], 16), x)
    assert_close(gradients(out, x, module), expected, 1e-6)
    assert sum(rows) == 2 * 48


def check_dropout_in_chunks(device):
    module, x = nn.Sequential(mlp(), nn.Dropout(0.5)).to(device), torch.randn(48, 6, requires_grad=True, device=device)
    results = []
    for run in (lambda: torch.cat([module(part) for part in x.split(16)]), lambda: chunked_forward(module, [x], 16)):
        torch.manual_seed(1)
        results.append([*gradients(run(), x, module), torch.rand(4, device=device)])
    assert_close(*results, 1e-6)


def test_a_replay_draws_the_same_dropout_and_leaves_the_generator_alone():
    check_dropout_in_chunks("cpu")


def test_frozen_chunks_within_frozen_chunks():
    frozen, last, x = mlp().requires_grad_(False), mlp(), torch.randn(48, 6)
    nested = chunked_forward(frozen, [x], 24, forward=lambda _, part: chunked_forward(frozen, [part], 8))
    last(nested).sum().backward()
    assert_close(last[0].weight.grad, torch.autograd.grad(last(frozen(x)).sum(), last[0].weight)[0], 1e-6)


def test_a_checkpoint_rewinds_dropout_and_outside_state():
    state, seen = {"calls": 0}, []

    def snapshot():
        calls = state["calls"]
        return lambda: state.update(calls=calls)

    def layer(x):
        state["calls"] += 1
        seen.append(is_recomputing())
        return nn.functional.dropout(x * state["calls"], 0.5).sin()

    x, results = torch.randn(100, requires_grad=True), []
    for run in (layer, lambda x: checkpoint(layer, x, snapshot=snapshot)):
        torch.manual_seed(1)
        state["calls"] = 0
        results.append(torch.autograd.grad(run(run(x)).sum(), x)[0])
    assert torch.equal(*results) and state["calls"] == 2
    assert seen == [False] * 4 + [True] * 2


def check_offload(device):
    layers, offload = [mlp().to(device) for _ in range(4)], HostOffload()
    x = torch.randn(4096, 6, requires_grad=True, device=device)
    expected = gradients(nn.Sequential(*layers)(x), x, layers[0])
    for _ in range(3):
        hidden, inputs = x, []
        for layer in layers:
            inputs.append(weakref.ref(hidden.untyped_storage()))
            with offload.saving():
                hidden = checkpoint(layer, hidden)
        offload.end_of_pass()
        gc.collect()
        assert [storage() is None for storage in inputs] == [False, True, True, True]
        assert_close(gradients(hidden, x, layers[0]), expected, 1e-6)
    assert offload.host_bytes == 4 * x.nbytes


def test_offloaded_inputs_leave_the_device_and_their_buffers_are_reused():
    check_offload("cpu")
