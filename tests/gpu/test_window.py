"""Sliding windows on the GPU's kernels, against fp64."""

import pytest

from tests.attention import cases
from tests.ranks import on_ranks

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    ("form", "batch", "lengths", "window"),
    [
        ("grouped", 2, None, 100),
        ("grouped", 2, None, 1024),
        ("mla", 1, None, 1100),
        ("grouped", 1, [300, 4200, 620], 1024),
        ("multi-head", 1, [2560, 2560], 200),
    ],
)
def test_a_window_on_one_rank(form, batch, lengths, window):
    cases.check_alone(form, 5120, batch, lengths, "cuda", window)


def test_a_window_in_the_ring():
    assert on_ranks(cases.check_spread, 2, 1024, 0, "cuda", 300, gpu=True) == [12] * 2
