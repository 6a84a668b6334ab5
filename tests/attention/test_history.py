"""One document by segments gives the results of the whole."""

import pytest

from tests.attention import cases


@pytest.mark.parametrize("form", cases.FORMS)
@pytest.mark.parametrize(("segment", "window"), [(16, None), (1, None), (49, None), (16, 5), (16, 17), (7, 30)])
def test_outputs_gradients_and_max_logits(form, segment, window):
    cases.check_by_segments(form, 50, segment, window=window)
