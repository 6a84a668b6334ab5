import pytest
import torch
import torch.nn.functional as F

from tests.attention.test_fused import LargestTensor
from tests.compare import assert_close, with_gradients
from tests.memory.cases import check_loss
from tests.ranks import on_ranks
from yunmo_megatron.memory import linear_cross_entropy


def test_uneven_and_empty_masks_give_the_gradients_of_the_plain_loss():
    check_loss()


def test_vocabulary_parallel_with_a_rank_of_padding_only():
    on_ranks(check_loss, 4)


def test_the_z_loss_alone_and_with_a_sharded_vocabulary():
    check_loss(z_loss=0.05)
    on_ranks(check_loss, 4, "pytorch", "cpu", 0.05)


def inputs():
    return (
        torch.randn(512, 4, requires_grad=True),
        torch.randn(1000, 4, requires_grad=True),
        torch.randint(1000, (512,)),
    )


def test_the_full_logits_never_exist():
    with LargestTensor() as largest:
        linear_cross_entropy(*inputs(), chunk_tokens=32).sum().backward()
    assert largest.elements == 32 * 1000


def test_a_chunk_of_several_strips():
    hidden, weight, labels = torch.randn(9000, 4), torch.randn(20, 4), torch.randint(20, (9000,))
    actual = with_gradients(lambda *x: linear_cross_entropy(*x, labels, chunk_tokens=9000), hidden, weight)
    expected = with_gradients(
        lambda x, w: F.cross_entropy(x @ w.T, labels, reduction="none"), hidden.double(), weight.double()
    )
    assert_close(actual, expected, 1e-5)


def test_the_hopper_backend_is_refused_elsewhere():
    with pytest.raises(ValueError, match="not a Hopper card"):
        linear_cross_entropy(torch.ones(2, 8), torch.ones(8, 8), torch.zeros(2, dtype=torch.long), backend="hopper")


def test_a_broken_promise_about_the_weights_is_an_error():
    losses = linear_cross_entropy(*inputs(), token_weights=torch.ones(512))
    with pytest.raises(RuntimeError, match="not a multiple"):
        losses.square().sum().backward()
