"""Attention layers that go by segments inside a document give the plain path's gradients."""

import pytest
import torch

from tests.compare import assert_close
from tests.patches.test_engine import ALL, HYBRID, PLAIN
from tests.runs import SMALL, TP, cached_gradients, gradients, train

DENSE = "--recipe tiny-dense --num-layers 1"
YARN = f"{HYBRID} --set model.mla_rotary=true --rope-type yarn --rotary-scaling-factor 4"
SELECTIVE = f"{PLAIN} --recompute-granularity selective --recompute-modules"


def with_a_position_for_each_token():
    """As a multimodal model has: the table runs on across the documents, at uneven distances."""
    from megatron.core.models.common.embeddings.rotary_pos_embedding import RotaryEmbedding

    stock, positions = RotaryEmbedding.forward, torch.arange(2 * 96) ** 2 % 101
    RotaryEmbedding.forward = lambda self, *_, **__: stock(self, 101, packed_seq=True)[positions]


@pytest.mark.parametrize(
    ("model", "packed", "world", "flags", "prepare"),
    [
        pytest.param(HYBRID, False, 1, ALL, None, id="hybrid"),
        pytest.param(YARN, True, 1, ALL, None, id="rotary-mla-packed"),
        pytest.param(YARN, True, 1, f"{SELECTIVE} mla_up_proj core_attn", None, id="selective-recompute"),
        pytest.param(YARN, False, 2, f"{ALL} {TP} 2 --set activation-checkpointing.by_segments=false", None, id="tp"),
        pytest.param(DENSE, True, 1, f"{SELECTIVE} core_attn", with_a_position_for_each_token, id="dense-packed"),
        pytest.param(f"{DENSE} --window-size 24,0", False, 1, "--patch rotary-variable-seq", None, id="window"),
    ],
)
def test_gradients(start, short_documents, model, packed, world, flags, prepare):
    common = f"{model} {SMALL} --data-path {short_documents}" + " --dataloader-inter-document-masking" * packed
    flags += " --set attention-init.segment_tokens=20"
    run, actual = gradients(f"{common} {flags}", start(model), world, prepare=prepare)
    expected_run, expected = cached_gradients(f"{common} {PLAIN}", start(model), prepare=prepare)
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-5)
    assert "long documents by segments" in " ".join(run.output.split())


def with_an_indexer_in_the_second_layer():
    """Megatron's sparse cores, which need Transformer Engine, are known by this attribute."""
    from megatron.core.transformer.transformer_block import TransformerBlock

    stock = TransformerBlock._build_layers

    def build_layers(block):
        stock(block)
        block.layers[1].self_attention.core_attention.indexer = None

    TransformerBlock._build_layers = build_layers


def test_a_layer_that_cannot_go_by_segments_says_so():
    flags = f"{DENSE} {SMALL} --num-layers 2 --train-iters 1 --no-patch attention-init.fused_core_attention"
    run = train(f"{flags} --set attention-init.segment_tokens=20", prepare=with_an_indexer_in_the_second_layer)
    said = " ".join((run.output + run.log).replace("│", " ").split())
    assert "documents are not split (another core attention" in said and "sparse attention with an indexer" in said
