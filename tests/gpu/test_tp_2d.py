"""A 2 x 2 grid in bf16 on NCCL ranks that share one card, against one rank in fp32 on CPU."""

import pytest

from tests.compare import assert_close
from tests.gpu.test_training import BATCH, DENSE, HYBRID
from tests.runs import cached_gradients, gradients
from tests.tp2d.runs import grid

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(("model", "packed"), [(DENSE, False), (HYBRID, True)], ids=["dense", "hybrid"])
def test_gradients_match_fp32_on_cpu(start, short_documents, model, packed):
    common = f"{model} {BATCH} {f'--data-path {short_documents} --dataloader-inter-document-masking' * packed}"
    checkpoint = start(f"{model} --patch cpu")
    run, actual = gradients(f"{common} --bf16 {grid(2, 2)}", checkpoint, 4, gpu=True)
    expected_run, expected = cached_gradients(f"{common} --patch cpu", checkpoint)
    run.assert_losses_match(expected_run, 3e-3)
    assert_close(actual, expected, 6e-2)
