import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests import oracles
from tests.attention import cases
from tests.compare import assert_close, random_lengths, with_gradients
from yunmo_megatron.attention import Documents, FusedAttention, by_heads, fused, reference
from yunmo_megatron.attention.block import Block
from yunmo_megatron.attention.fused import kernel_for
from yunmo_megatron.attention.rectangles import Rectangles
from yunmo_megatron.attention.triangles import Triangles


class LargestTensor(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.elements = max(self.elements, result.untyped_storage().nbytes() // result.element_size())
        return result


@pytest.mark.parametrize("form", cases.FORMS)
def test_outputs_gradients_and_max_logits(form):
    cases.check_alone(form, 150, 2, None)
    for seed in range(5):
        cases.check_alone(form, 200, 1, random_lengths(random.Random(seed), 200))


@pytest.mark.parametrize(("form", "heads"), [("grouped", 1), ("grouped", 3), ("grouped", 5), ("mla", 3)])
def test_inputs_too_large_for_one_call_go_by_heads(monkeypatch, form, heads):
    monkeypatch.setattr(by_heads, "MOST_ELEMENTS", heads * 200 * cases.inputs(form, 1)[0].shape[3])
    assert isinstance(kernel_for(*cases.inputs(form, 200), Block(scale=1.0, causal=True)), by_heads.ByHeads)
    cases.check_alone(form, 100, 2, None)
    cases.check_alone(form, 200, 1, random_lengths(random.Random(0), 200))
    with pytest.raises(ValueError, match="one attention head"):
        FusedAttention()(*cases.inputs(form, 200, 6))


@pytest.mark.parametrize("window", [2, 40, 75, 149, 150])
def test_a_sliding_window(window, monkeypatch):
    cases.check_alone("grouped", 150, 2, None, window=window)
    cases.check_alone("mla", 150, 1, [3, 90, 57], window=window)
    if window < 150:
        monkeypatch.setattr(fused, "kernel_for", lambda *_: Triangles(reference))
        cases.check_alone("grouped", 150, 2, None, window=window)
        cases.check_alone("mla", 150, 1, None, window=window)


def test_without_a_mask_queries_and_keys_may_differ_in_number():
    q, k, v = cases.inputs("grouped", 90)
    actual = with_gradients(FusedAttention(causal=False, scale=0.3), q[:70], k, v)
    assert_close(actual, with_gradients(lambda *x: oracles.attention(*x, causal=False, scale=0.3), q[:70], k, v), 1e-5)


@pytest.mark.parametrize(("queries", "keys"), [(8, 8), (45, 61), (24, 9), (11, 32), (3, 20), (20, 3)])
def test_an_unmasked_block_in_rectangles(queries, keys):
    cases.check_rectangles(Rectangles(reference, reference, 8), queries, keys)


def test_nothing_as_large_as_s_by_s_exists():
    with LargestTensor() as largest:
        with_gradients(FusedAttention(), *cases.inputs("multi-head", 2048))
    assert largest.elements <= 2048 * 2048 // 8


def test_2048_documents_at_32_heads_equal_each_alone():
    lengths = [1, 2, 3, 2] * 512
    q, k, v = (torch.randn(4096, 1, 32, 4) for _ in range(3))
    actual = with_gradients(lambda *x: FusedAttention()(*x, documents=Documents.from_lengths(lengths)), q, k, v)

    def alone(*tensors):
        return torch.cat(
            [oracles.attention(*parts) for parts in zip(*(t.split(lengths) for t in tensors), strict=True)]
        )

    assert_close(actual, with_gradients(alone, q, k, v), 1e-5)


def test_dropout_is_the_same_draw_in_the_backward_pass():
    attention = FusedAttention(dropout=0.3)

    def seeded(*tensors):
        torch.manual_seed(1)
        return attention(*tensors)

    tensors = [torch.randn(70, 1, 2, 2, dtype=torch.float64, requires_grad=True) for _ in range(3)]
    assert torch.autograd.gradcheck(seeded, tensors, fast_mode=True)
    assert not torch.allclose(seeded(*tensors), oracles.attention(*tensors))
    assert torch.allclose(attention.eval()(*tensors), oracles.attention(*tensors))


def test_inputs_that_do_not_fit_are_refused():
    q, k, v = cases.inputs("grouped", 8, batch=2)
    with pytest.raises(ValueError, match="batch of one"):
        FusedAttention()(q, k, v, documents=Documents((0, 8)))
    with pytest.raises(ValueError, match="do not divide"):
        FusedAttention()(q[:, :, :3], k, v)
    with pytest.raises(ValueError, match="at least 1"):
        FusedAttention(window=0)
    with pytest.raises(ValueError, match="window needs causal"):
        FusedAttention(window=4)(q, k, v, causal=False)
