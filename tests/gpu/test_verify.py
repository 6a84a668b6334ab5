"""`yunmo verify` raises no false alarm on the GPU's kernels."""

from importlib.util import find_spec

import pytest

from yunmo_megatron.testing import assert_equivalent

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize(
    "flags", ["--recipe hybrid-1b", "--recipe dense-1b --patch muonclip --set fused-loss.z_loss=0.01"]
)
def test_a_shrunk_recipe_is_the_plain_model(flags):
    report = assert_equivalent(flags, shrink=True)
    assert "on cuda" in report.job and "fused-ops" in report.job and "on cpu" in report.reference


@pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine")
def test_our_layers_against_transformer_engines():
    report = assert_equivalent("--recipe dense-1b", shrink=True, against="--transformer-impl transformer_engine")
    assert "Transformer Engine" in report.reference
