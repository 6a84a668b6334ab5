import random

import pytest
import torch

from tests import oracles
from tests.attention.test_fused import LargestTensor
from tests.compare import assert_close, random_lengths, with_gradients
from tests.kda import cases
from tests.ranks import on_ranks
from yunmo_megatron.kda.layer import KdaLayer, KdaWeights
from yunmo_megatron.sequence import Documents


def layer(weights):
    return KdaLayer(weights=KdaWeights(*weights), norm_eps=1e-5)


@pytest.mark.parametrize("lengths", [None, [65, 130, 1, 2], *(random_lengths(random.Random(s), 198) for s in range(3))])
def test_whole_and_by_segments_equal_each_document_alone(lengths):
    tensors, documents = (cases.layer_inputs(1 if lengths else 2, 198), lengths and Documents.from_lengths(lengths))
    expected = with_gradients(lambda x, *w: oracles.kda_layer(x, w, lengths), *tensors)
    assert_close(with_gradients(lambda x, *w: layer(w)(x, documents), *tensors), expected, 1e-5)
    assert_close(with_gradients(lambda x, *w: layer(w).by_segments(x, 64, documents), *tensors), expected, 1e-5)


def test_the_working_set_does_not_grow_with_length():
    x, *weights = cases.layer_inputs(1, 1024)
    with LargestTensor() as largest:
        with_gradients(lambda x, *w: layer(w).by_segments(x, 64), x, *weights)
    assert largest.elements == x.numel()


@pytest.mark.parametrize("world", [2, 4])
def test_headwise_and_chunkwise_match_one_rank(world):
    assert on_ranks(cases.check_spread, world, 144, 2) == [20] * world


def test_a_change_in_one_document_leaves_the_others_untouched():
    x, *weights = cases.layer_inputs(1, 200)
    documents, changed = Documents((0, 70, 72, 200)), x.clone()
    changed[:, 70:72] += 1
    before, after = (layer(weights).by_segments(t, 64, documents) for t in (x, changed))
    assert (before != after).any(-1)[0].nonzero().flatten().tolist() == [70, 71]
    assert torch.isfinite(after).all()
