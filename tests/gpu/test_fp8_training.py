"""Whole runs in FP8 on the GPU's fast path. Ranks share one card. Run with -s to see the errors that were measured."""

import pytest

from tests.compare import relative_error
from tests.gpu.test_training import BATCH, DENSE, HYBRID, ULYSSES
from tests.runs import EP, TP, cached_gradients, gradients, tensors, train

pytestmark = pytest.mark.gpu

WITH_EXPERTS = f"{HYBRID} --hybrid-layer-pattern K-+E --num-experts 4 --moe-router-topk 4 --moe-ffn-hidden-size 256"
"""Every token meets every expert, so that no rounding changes a route."""
WITH_EXPERTS += (
    " --moe-shared-expert-intermediate-size 256 --moe-router-dtype fp32 --moe-token-dispatcher-type alltoall"
)
WITH_EXPERTS += " --moe-router-load-balancing-type none"
FROM_FP32, ACROSS_RANKS = (1e-2, 0.35), (3e-3, 0.25)
"""Relative errors of the loss, and of any one gradient. On a CPU the reference gives 4e-3 and 0.21; 9e-4 and 0.10."""


def assert_near(result, expected, tolerances):
    (run, actual), (expected_run, wanted) = result, expected
    errors = {name: relative_error(actual[name], wanted[name]) for name in wanted}
    loss, worst = abs(run.losses[0] / expected_run.losses[0] - 1), max(errors, key=errors.get)
    print(f"loss {loss:.1e}; gradients {errors[worst]:.3f} at most, in {worst}")
    run.assert_losses_match(expected_run, tolerances[0])
    assert all(error <= tolerances[1] for error in errors.values()), errors


def flags_of(model, recipe="tensorwise"):
    return f"{model} {BATCH} --bf16 --patch fp8 --fp8-recipe {recipe}"


@pytest.mark.parametrize(
    ("model", "recipe", "flags"),
    [
        (DENSE, "tensorwise", " --fp8-output-proj"),
        (f"{DENSE} --apply-layernorm-1p", "tensorwise", ""),
        (WITH_EXPERTS, "tensorwise", ""),
        (WITH_EXPERTS, "blockwise", ""),
    ],
    ids=["dense", "zero-centred", "hybrid", "hybrid-blockwise"],
)
def test_gradients_are_near_fp32s_on_cpu(start, model, recipe, flags):
    checkpoint = start(f"{model} --patch cpu")
    result = cached_gradients(flags_of(model, recipe) + flags, checkpoint, gpu=True)
    assert "Idle: fp8" not in result[0].output and "fp8_underflow" in result[0].records[0]
    assert_near(result, cached_gradients(f"{model} {BATCH} --patch cpu", checkpoint), FROM_FP32)


@pytest.mark.parametrize(
    ("recipe", "flags"),
    [
        ("tensorwise", f"{TP} 2 --sequence-parallel"),
        ("blockwise", f"{TP} 2 --sequence-parallel"),
        ("tensorwise", ULYSSES),
        ("tensorwise", f"{EP} 2"),
    ],
    ids=["tp2", "tp2-blockwise", "cp2", "ep2"],
)
def test_two_ranks_give_one_ranks_loss_and_gradients(start, recipe, flags):
    common, checkpoint = flags_of(WITH_EXPERTS, recipe), start(f"{WITH_EXPERTS} --patch cpu")
    two = gradients(f"{common} {flags}", checkpoint, 2, gpu=True)
    assert_near(two, cached_gradients(common, checkpoint, gpu=True), ACROSS_RANKS)


def test_a_restart_changes_no_bit(tmp_path):
    common = f"{flags_of(DENSE)} --patch muonclip --deterministic-mode --train-iters 4"
    options = {"gpu": True, "environment": {"NCCL_ALGO": "Ring", "CUBLAS_WORKSPACE_CONFIG": ":4096:8"}}
    whole = train(f"{common} --save {tmp_path}/whole --save-interval 2", **options)
    resumed = train(f"{common} --load {tmp_path}/whole --ckpt-step 2 --save {tmp_path}/resumed", **options)
    assert resumed.losses == whole.losses[2:]
    expected = tensors(tmp_path / "whole")
    assert all(value.equal(expected[name]) for name, value in tensors(tmp_path / "resumed").items())
