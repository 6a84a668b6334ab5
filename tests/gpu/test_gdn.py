"""Gated DeltaNet on the GPU's kernels."""

import pytest

from tests.compare import assert_close
from tests.kda import gdn_cases as cases
from tests.runs import cached_gradients, gradients
from yunmo_megatron.kda import chunk_kda

pytestmark = pytest.mark.gpu
MODEL = (
    "--recipe tiny-gdn --hybrid-layer-pattern G-*- --num-layers 4 --hidden-size 256 --num-attention-heads 4 "
    "--linear-key-head-dim 128 --linear-value-head-dim 128 --norm-epsilon 1e-4"
)
"""With the default epsilon, the output norm magnifies tokens whose output is nearly zero. bf16 alone then moves
gradients by 5 to 8%, on a CPU too; with this one, by 2.5%."""


@pytest.mark.parametrize("decay", ["near 0", "about -1", "near -20", "0 to -60"])
def test_the_kernels_match_fp64(decay):
    cases.check("cuda", [1, 0, 5000, 20, 700], 2, 2, decay, kernel=chunk_kda)


@pytest.mark.parametrize("widths", [(64, 64), (128, 256)], ids=["narrow", "chunkwise"])
def test_other_widths(widths):
    cases.check("cuda", [300], 2, 1, "mild", batch=2, widths=widths, kernel=chunk_kda)


@pytest.mark.parametrize("flags", ["", "--set engine.recurrent_segment_tokens=128", "--no-patch fused-ops"])
def test_gradients_match_fp32_on_cpu(start, short_documents, flags):
    common = f"{MODEL} --seq-length 512 --global-batch-size 4 --data-path {short_documents}"
    common += " --dataloader-inter-document-masking"
    run, actual = gradients(f"{common} --bf16 {flags}", start(MODEL), gpu=True)
    expected_run, expected = cached_gradients(common, start(MODEL))
    run.assert_losses_match(expected_run, 3e-3)
    assert_close(actual, expected, 6e-2)
