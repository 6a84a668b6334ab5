"""A mixer that shares a checkpoint with its MLP runs twice, not three times, for the plain path's gradients."""

import json
from collections import Counter
from functools import partial

import pytest

from tests.compare import assert_close
from tests.patches.test_engine import ALL, HYBRID, PLAIN, SEGMENTS, SERIAL_CHUNKS
from tests.runs import PP, SMALL, TP, cached_gradients, gradients, train

TWICE, THRICE = {"kda": 2, "attention": 2}, {"kda": 3, "attention": 3}
BIASED = "--recipe tiny-dense --num-layers 1 --normalization LayerNorm --set megatron.disable-bias-linear=false"
SHARDED = "--overlap-grad-reduce --use-distributed-optimizer --overlap-param-gather"


def count_tokens(path, hook):
    """Keeps the count of tokens that have gone through each kind of mixer."""
    from megatron.core.ssm.mlp_layer import MLPLayer

    from yunmo_megatron.attention import FusedAttention
    from yunmo_megatron.kda.layer import KdaLayer

    def counting(kind, real, self, x, *args, **kwargs):
        counts[kind] += x.shape[0] * x.shape[1]
        path.write_text(json.dumps(counts))
        return real(self, x, *args, **kwargs)

    def hooked(self, *args, real=MLPLayer.__init__, **kwargs):
        real(self, *args, **kwargs)
        self.mlp.linear_fc2.register_forward_hook(lambda *_: None)

    counts, project, attend = Counter(), KdaLayer.project, FusedAttention.forward
    KdaLayer.project = lambda *args, **kwargs: counting("kda", project, *args, **kwargs)
    FusedAttention.forward = lambda *args, **kwargs: counting("attention", attend, *args, **kwargs)
    if hook:
        MLPLayer.__init__ = hooked


@pytest.mark.parametrize(
    ("model", "world", "flags", "hook", "runs"),
    [
        pytest.param(HYBRID, 1, ALL, False, TWICE, id="hybrid"),
        pytest.param(HYBRID, 1, f"{ALL} --set activation-checkpointing.by_segments=false", False, THRICE, id="off"),
        pytest.param(HYBRID, 1, f"{ALL} --set engine.recurrent_segment_tokens=256", False, TWICE, id="one"),
        pytest.param(HYBRID, 1, ALL, True, THRICE, id="hooked"),
        pytest.param(BIASED, 1, f"{SERIAL_CHUNKS} {SEGMENTS}", False, {"attention": 2}, id="dense"),
        pytest.param(HYBRID, 4, f"{ALL} {TP} 2 {SHARDED}", False, None, id="tp-dp"),
        pytest.param(HYBRID, 2, f"{ALL} {PP} 2 --set engine.feed_forward_serial_backward=false", False, None, id="pp"),
    ],
)
def test_runs_and_gradients(tmp_path, start, short_documents, model, world, flags, hook, runs):
    common = f"{model} {SMALL} --data-path {short_documents} --dataloader-inter-document-masking"
    prepare = runs and partial(count_tokens, tmp_path / "counts", hook)
    segmented = f"{common} {flags} --set attention-init.segment_tokens=100"
    run, actual = gradients(segmented, start(model), world, prepare=prepare)
    expected_run, expected = cached_gradients(f"{common} {PLAIN}", start(model))
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-5)
    assert ("mixer and MLP by segments" in run.output) == (runs != THRICE)
    assert ("three times (hooks" in run.output) == hook
    if runs:
        counts = json.loads((tmp_path / "counts").read_text())
        assert counts == {kind: count * 4 * 96 for kind, count in runs.items()}


def test_a_rank_with_one_long_document_reduces_as_the_others_do(uneven_documents):
    """Also without `compat`'s queue, which FSDP lacks. At this width two buckets are of one size: a swap is silent."""
    common = f"--recipe tiny-dense --num-layers 1 --ffn-hidden-size 385 --data-path {uneven_documents} --train-iters 8"
    common += " --dataloader-inter-document-masking --seq-length 96 --micro-batch-size 1 --global-batch-size 2"
    overlapped = "--overlap-grad-reduce --ddp-bucket-size 30000 --set compat.ordered_buckets=false"
    train(f"{common} {overlapped} --set attention-init.segment_tokens=50", 2).assert_losses_match(train(common), 1e-5)


def go_around_the_patch():
    from megatron.core.ssm.gated_delta_net.kda import KimiDeltaAttention

    stock = KimiDeltaAttention.forward
    KimiDeltaAttention.__call__ = stock


def test_a_mixer_that_would_take_a_segment_for_the_whole_sequence_stops_the_run():
    run = train(f"{HYBRID} {SMALL} {ALL} --train-iters 1", prepare=go_around_the_patch, succeeds=False)
    assert not run.records and "activation-checkpointing.by_segments=false" in run.output
