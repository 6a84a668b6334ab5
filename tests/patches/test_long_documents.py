"""Attention layers that go by segments inside a document give the plain path's gradients."""

import pytest

from tests.compare import assert_close
from tests.patches.test_engine import ALL, HYBRID, PLAIN
from tests.runs import SMALL, TP, cached_gradients, gradients

DENSE = "--recipe tiny-dense --num-layers 1"
YARN = f"{HYBRID} --set model.mla_rotary=true --rope-type yarn --rotary-scaling-factor 4"


@pytest.mark.parametrize(
    ("model", "packed", "world", "flags"),
    [
        pytest.param(HYBRID, False, 1, ALL, id="hybrid"),
        pytest.param(YARN, True, 1, ALL, id="rotary-mla-packed"),
        pytest.param(YARN, False, 2, f"{ALL} {TP} 2 --set activation-checkpointing.by_segments=false", id="tp"),
        pytest.param(DENSE, True, 1, "--no-patch activation-checkpointing", id="dense-packed"),
        pytest.param(f"{DENSE} --window-size 24,0", False, 1, "--patch rotary-variable-seq", id="window"),
    ],
)
def test_gradients(start, short_documents, model, packed, world, flags):
    common = f"{model} {SMALL} --data-path {short_documents}" + " --dataloader-inter-document-masking" * packed
    run, actual = gradients(f"{common} {flags} --set attention-init.segment_tokens=20", start(model), world)
    expected_run, expected = cached_gradients(f"{common} {PLAIN}", start(model))
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-5)
    assert "long documents by segments" in " ".join(run.output.split())


def test_a_layer_that_cannot_split_a_document_says_so(start):
    flags = f"{DENSE} {SMALL} {PLAIN} --recompute-granularity selective"
    run, actual = gradients(f"{flags} --set attention-init.segment_tokens=20", start(DENSE))
    assert "documents are not split (selective recompute" in run.output
    assert_close(actual, cached_gradients(flags, start(DENSE))[1], 1e-5)
