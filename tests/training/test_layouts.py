"""The loss and every gradient are those of one rank, however the model is split."""

import pytest

from tests.compare import assert_close
from tests.runs import CP, EP, PP, SMALL, TP, cached_gradients, cached_train, gradients, train

SERIAL = "--set engine.recurrent_segment_tokens=64"
LAYOUTS = {
    "dp2": (2, ""),
    "tp2-sp": (2, f"{TP} 2 --sequence-parallel"),
    "pp2": (2, f"{PP} 2"),
    "cp2": (2, f"{CP} 2 --patch ulysses"),
    "tp2-cp2": (4, f"{TP} 2 {CP} 2 --patch ulysses"),
}


def five_steps(recipe, start):
    model = f"--recipe {recipe}"
    return f"{model} {SMALL} --patch muonclip --load {start(model)} --finetune --train-iters 5"


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("recipe", "extra"), [("tiny", ""), ("tiny", SERIAL), ("tiny-dense", "")], ids=["tiny", "serial", "dense"]
)
def test_five_steps_of_muonclip_match_one_rank(start, recipe, extra, layout):
    world, flags = LAYOUTS[layout]
    run = train(f"{five_steps(recipe, start)} {flags} {extra}", world)
    assert len(run.losses) == 5
    run.assert_losses_match(cached_train(five_steps(recipe, start)), 1e-4)


def test_kda_serial_changes_nothing_on_one_rank(start):
    train(f"{five_steps('tiny', start)} {SERIAL}").assert_losses_match(cached_train(five_steps("tiny", start)), 1e-5)


MLA = "--recipe tiny-dense --set megatron.group-query-attention=false --multi-latent-attention --kv-lora-rank 16 "
MLA += "--q-lora-rank 24 --qk-head-dim 8 --qk-pos-emb-head-dim 8 --v-head-dim 12 "
MLA += "--rope-type rope --qk-layernorm --num-layers 2"
TIED = "--recipe tiny-dense --num-layers 2 --set megatron.untie-embeddings-and-output-weights=false "
TIED += "--set megatron.disable-bias-linear=false"
WINDOW = "--recipe tiny-dense --window-size 10,0 --window-attn-skip-freq 3"
HYBRID, ADAPTIVE = (f"--context-parallel-algo {name}" for name in ("hybrid_cp_algo", "hybrid_adaptive_cp_algo"))
FULL_GATES = "--recipe tiny --hybrid-layer-pattern K-*- --set model.kda_two_stage_gates=false"


@pytest.mark.parametrize(
    ("model", "world", "flags"),
    [
        ("--recipe tiny", 2, f"{TP} 2"),
        ("--recipe tiny", 2, f"{TP} 2 {SERIAL} --no-patch fused-loss"),
        ("--recipe tiny", 4, f"{TP} 2 --sequence-parallel {CP} 2 --patch ulysses --set ulysses.kda_mode=chunkwise"),
        ("--recipe tiny-dense", 4, f"{TP} 4 --sequence-parallel"),
        ("--recipe tiny-dense", 2, f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1"),
        ("--recipe tiny-moe", 2, f"{EP} 2"),
        ("--recipe tiny-moe", 2, f"{TP} 2 --sequence-parallel"),
        (MLA, 2, f"{TP} 2"),
        (MLA, 4, f"{TP} 2 --sequence-parallel {CP} 2 --patch ulysses"),
        (MLA, 1, "--no-patch attention-init"),
        (WINDOW, 1, "--no-patch attention-init"),
        (WINDOW, 4, f"{PP} 2 {CP} 2 --patch ulysses {HYBRID} --ulysses-degree-in-cp 1"),
        (TIED, 4, f"{TP} 2 --sequence-parallel {PP} 2"),
        (FULL_GATES, 2, f"{TP} 2 --sequence-parallel {SERIAL}"),
    ],
)
def test_gradients_match_one_rank(start, model, world, flags):
    expected_run, expected = cached_gradients(f"{model} {SMALL}", start(model))
    run, actual = gradients(f"{model} {SMALL} {flags}", start(model), world)
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize(
    ("model", "world", "flags"),
    [
        ("--recipe tiny", 2, f"{CP} 2 {SERIAL}"),
        ("--recipe tiny", 4, f"{CP} 4"),
        ("--recipe tiny", 4, f"{CP} 4 {ADAPTIVE} --ulysses-degree-in-cp 2 --linear-cp-mode chunkwise {SERIAL}"),
        ("--recipe tiny", 4, f"{TP} 2 --sequence-parallel {PP} 2 {SERIAL}"),
        ("--recipe tiny", 1, f"{SERIAL} --set attention-init.segment_tokens=64 --micro-batch-size 1"),
        ("--recipe tiny-dense", 2, f"{CP} 2 --set ulysses.head_groups=2"),
        ("--recipe tiny-dense", 4, f"{CP} 4 --patch rotary-variable-seq"),
        ("--recipe tiny-dense", 4, f"{CP} 2 {TP} 2 --sequence-parallel {HYBRID} --ulysses-degree-in-cp 1"),
        ("--recipe tiny-dense", 4, f"{CP} 2 {PP} 2"),
        ("--recipe tiny-dense", 1, "--set attention-init.segment_tokens=64"),
        ("--recipe tiny-moe", 2, f"{CP} 2 {EP} 2"),
        (WINDOW, 4, f"{CP} 4 {ADAPTIVE} --ulysses-degree-in-cp 2"),
        (MLA, 2, f"{CP} 2 {ADAPTIVE} --ulysses-degree-in-cp 1"),
    ],
)
def test_packed_gradients_match_one_rank(start, short_documents, model, world, flags):
    packed = f"{model} {SMALL} --data-path {short_documents} --dataloader-inter-document-masking --eod-mask-loss"
    expected_run, expected = cached_gradients(packed, start(model))
    run, actual = gradients(f"{packed} --patch ulysses {flags}", start(model), world)
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-5)


@pytest.mark.parametrize("recipe", ["tiny", "tiny-dense"])
def test_packed_losses_are_the_same_at_cp_1_2_and_4(start, short_documents, recipe):
    packed = (
        f"{five_steps(recipe, start)} --data-path {short_documents} --dataloader-inter-document-masking --train-iters 3"
    )
    one = train(packed)
    for ranks in (2, 4):
        train(f"{packed} --patch ulysses {CP} {ranks}", ranks).assert_losses_match(one, 1e-5)


@pytest.mark.parametrize("packing", ["", "--dataloader-inter-document-masking"], ids=["plain", "packed"])
def test_a_length_that_changes_each_step_passes_through_a_pipeline(start, short_documents, packing):
    base = f"{five_steps('tiny-dense', start)} --data-path {short_documents} {packing} --train-iters 4"
    varying = f"{base} --patch rotary-variable-seq --set rotary-variable-seq.lengths=1:32,2:96,3:16,4:64"
    one = train(varying)
    train(f"{varying} {PP} 2 {CP} 2 --patch ulysses", 4).assert_losses_match(one, 1e-5)
    assert one.losses[0] != pytest.approx(train(f"{base} --train-iters 1").losses[0], rel=1e-4)
