"""Gated DeltaNet on each of our paths gives the gradients of Megatron's own layer, on Megatron's own PyTorch kernel."""

import pytest

from tests.compare import assert_close
from tests.runs import CP, PP, SMALL, TP, cached_gradients, cached_train, gradients, train, yunmo

MODEL = "--recipe tiny-gdn --hybrid-layer-pattern G-*- --num-layers 4"
CENTRED = f"{MODEL} --set model.gdn_plain_output_norm=false"
SERIAL = "--set engine.recurrent_segment_tokens=64"
CHUNKWISE = "--patch ulysses --set ulysses.kda_mode=chunkwise"


@pytest.mark.parametrize(
    ("model", "world", "flags"),
    [
        (MODEL, 1, ""),
        (MODEL, 1, f"{SERIAL} --set kda-serial.whole_layer=false"),
        (MODEL, 2, f"{TP} 2 {SERIAL}"),
        (CENTRED, 2, f"{TP} 2 --sequence-parallel {SERIAL}"),
        (MODEL, 4, f"{TP} 2 --sequence-parallel {CP} 2 {CHUNKWISE}"),
    ],
)
def test_gradients_are_those_of_megatrons_layer(start, model, world, flags):
    expected_run, expected = cached_gradients(f"{model} {SMALL} --gdn-kernel-backend torch", start(model))
    run, actual = gradients(f"{model} {SMALL} {flags}", start(model), world)
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("world", "flags"), [(1, SERIAL), (2, f"{CP} 2 --patch ulysses {SERIAL}"), (2, f"{CP} 2 {CHUNKWISE}")]
)
def test_packed_gradients_match_one_rank(start, short_documents, world, flags):
    packed = f"{MODEL} {SMALL} --data-path {short_documents} --dataloader-inter-document-masking --eod-mask-loss"
    expected_run, expected = cached_gradients(packed, start(MODEL))
    run, actual = gradients(f"{packed} {flags}", start(MODEL), world)
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--linear-num-value-heads 3", "must be a multiple of its 2 key heads"),
        (f"{CP} 4 --patch ulysses", "works with --set ulysses.kda_mode=chunkwise"),
        ("--deterministic-mode", "needs --gdn-kernel-backend torch"),
        ("--gdn-kernel-backend torch --dataloader-inter-document-masking", "or --dataloader-inter-document-masking."),
    ],
)
def test_what_it_cannot_do_is_refused_before_it_starts(flags, message):
    statuses, output = yunmo(f"plan {MODEL} {flags}")
    assert statuses == [2] and message in output


def test_the_advice_for_deterministic_mode_works():
    assert train(f"{MODEL} {SMALL} --train-iters 1 --deterministic-mode --gdn-kernel-backend torch").losses


def test_steps_of_muonclip_match_one_rank(start):
    steps = f"{MODEL} {SMALL} --patch muonclip --load {start(MODEL)} --finetune --train-iters 4"
    train(f"{steps} {TP} 2 {PP} 2 {SERIAL}", 4).assert_losses_match(cached_train(steps), 1e-4)
