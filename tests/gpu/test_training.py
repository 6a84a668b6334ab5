"""Whole bf16 runs on the GPU's fast path, against the same model in fp32 on CPU. Ranks share one card."""

import pytest

from tests.compare import assert_close
from tests.patches.test_engine import FEED_FORWARD, PLAIN, RECOMPUTE, RECURRENT
from tests.runs import CP, EP, PP, TP, cached_gradients, gradients, train

pytestmark = pytest.mark.gpu

SIZE = "--hidden-size 256 --ffn-hidden-size 512 --vocab-size 257 --num-attention-heads 4 --num-workers 0"
SIZE += " --set megatron.bf16=false"
HYBRID = f"--recipe hybrid-1b {SIZE} --hybrid-layer-pattern K-+- --linear-num-key-heads 4 --linear-num-value-heads 4"
DENSE = f"--recipe dense-1b {SIZE} --num-layers 2 --num-query-groups 2"
EXPERTS = f"{DENSE} --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 128 --moe-router-dtype fp32"
BATCH = "--seq-length 512 --micro-batch-size 2 --global-batch-size 4"
ENGINE = "--set engine.recurrent_segment_tokens=128 --set engine.feed_forward_chunk_tokens=192"
SERIAL = f"{ENGINE} --set engine.feed_forward_serial_backward=true --patch activation-offload"
ULYSSES = f"--patch ulysses {CP} 2"


@pytest.mark.parametrize(
    ("model", "packed", "world", "flags"),
    [
        pytest.param(HYBRID, False, 1, "", id="hybrid"),
        pytest.param(
            HYBRID, False, 1, f"{ENGINE} --set engine.cross_entropy_backend=pytorch --no-patch fused-ops", id="chunks"
        ),
        pytest.param(HYBRID, True, 1, f"{SERIAL} --set attention-init.segment_tokens=256", id="serial"),
        pytest.param(HYBRID, False, 1, f"{SERIAL} --set attention-init.segment_tokens=128", id="long-document"),
        pytest.param(f"{HYBRID} --set model.mla_rotary=true", False, 1, "", id="rotary-mla"),
        pytest.param(HYBRID, False, 2, f"{SERIAL} --overlap-grad-reduce", id="serial-dp2"),
        pytest.param(HYBRID, True, 2, f"{ULYSSES} {ENGINE}", id="cp2"),
        pytest.param(HYBRID, False, 4, f"{TP} 2 --sequence-parallel {PP} 2 {SERIAL}", id="tp2-pp2"),
        pytest.param(HYBRID, False, 2, "--overlap-grad-reduce", id="dp2"),
        pytest.param(DENSE, False, 1, "", id="dense"),
        pytest.param(
            f"{DENSE} --set megatron.untie-embeddings-and-output-weights=false", True, 4, f"{ULYSSES} {TP} 2", id="tied"
        ),
    ],
)
def test_gradients_match_fp32_on_cpu(start, short_documents, model, packed, world, flags):
    common = f"{model} {BATCH} {f'--data-path {short_documents} --dataloader-inter-document-masking' * packed}"
    checkpoint = start(f"{model} --patch cpu")
    run, actual = gradients(f"{common} --bf16 {flags}", checkpoint, world, gpu=True)
    expected_run, expected = cached_gradients(f"{common} --patch cpu", checkpoint)
    assert "autotuned" not in run.output
    run.assert_losses_match(expected_run, 3e-3)
    assert_close(actual, expected, 6e-2)


@pytest.mark.parametrize("backend", ["liger", "pytorch"])
@pytest.mark.parametrize("recompute", RECOMPUTE)
@pytest.mark.parametrize("recurrent", RECURRENT)
@pytest.mark.parametrize("feed_forward", FEED_FORWARD)
def test_every_combination_of_engine_settings(start, feed_forward, recurrent, recompute, backend):
    loss = f"--set engine.cross_entropy_backend={backend} --set fused-loss.softmax_in_product=false"
    flags = f"{FEED_FORWARD[feed_forward]} {RECURRENT[recurrent]} {RECOMPUTE[recompute]} {loss}"
    checkpoint = start(f"{HYBRID} --patch cpu")
    run, actual = gradients(f"{HYBRID} {BATCH} --bf16 {flags} --set fused-loss.chunk_tokens=384", checkpoint, gpu=True)
    expected_run, expected = cached_gradients(f"{HYBRID} {BATCH} --patch cpu {PLAIN}", checkpoint)
    run.assert_losses_match(expected_run, 3e-3)
    assert_close(actual, expected, 6e-2)


@pytest.mark.parametrize(
    ("world", "flags"), [(1, ""), (2, f"{EP} 2 --moe-token-dispatcher-type alltoall")], ids=["alone", "ep2"]
)
def test_grouped_experts_match_the_loop(start, world, flags):
    common, checkpoint = f"{EXPERTS} {BATCH} --global-batch-size 8 --bf16 {flags}", start(f"{EXPERTS} --patch cpu")
    run, actual = gradients(common, checkpoint, world, gpu=True)
    assert "grouped experts" in run.output
    assert_close(actual, gradients(f"{common} --no-patch fused-ops", checkpoint, world, gpu=True)[1], 6e-2)


def test_a_seed_gives_the_same_weights_with_megatrons_warm_up_and_without():
    common = f"{HYBRID} {BATCH} --bf16 --train-iters 1"
    train(f"{common} --no-patch fused-ops", gpu=True).assert_losses_match(train(common, gpu=True), 2e-4)


def test_muonclip_under_ulysses_matches_one_rank(start):
    common = f"{HYBRID} {BATCH} --bf16 --patch muonclip,kda-serial --set muonclip.qk_clip_tau=2 --train-iters 10"
    common += f" --load {start(f'{HYBRID} --patch cpu')} --finetune"
    one = train(common, gpu=True)
    assert one.records[0]["clipped_heads"] > 0
    train(f"{common} {ULYSSES}", 2, gpu=True).assert_losses_match(one, 3e-3)


@pytest.mark.parametrize("recipe", ["tiny", "tiny-moe", "tiny-dense"])
def test_the_tiny_recipes_give_the_losses_that_they_give_on_cpu(start, recipe):
    common = f"--recipe {recipe} --patch muonclip --load {start(f'--recipe {recipe}')} --finetune --train-iters 3"
    run = train(common, gpu=True)
    assert "on cuda" in run.output and "autotuned" not in run.output
    run.assert_losses_match(train(common), 3e-3)
