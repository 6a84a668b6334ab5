"""`assert_equivalent` finds planted faults of many kinds, and names the step, the layer and the kind of tensor."""

import math

import pytest
import torch

from tests.ranks import in_a_process
from tests.runs import CP, PP, TP
from tests.training.test_layouts import MLA, TIED
from tests.verification import faults
from yunmo_megatron import ConfigError, apply
from yunmo_megatron.testing import NotEquivalent, assert_equivalent

BATCH = "--seq-length 32 --micro-batch-size 1 --global-batch-size 2"
DENSE = "--recipe tiny-dense --num-layers 2"
EXPERTS = "--recipe tiny-moe --hybrid-layer-pattern +E"
MTP = f"{TIED} --mtp-num-layers 1 --mtp-loss-scaling-factor 1 {PP} 2 --deterministic-mode"
PACKED_KDA = "--recipe tiny --hybrid-layer-pattern K-K- --dataloader-inter-document-masking"


def report_on(flags, patch=None, **options):
    with pytest.raises(NotEquivalent) as caught:
        assert_equivalent(f"{BATCH} {flags}", patches=[patch] if patch else [], **options)
    return caught.value.report


def first_difference(report):
    assert report.differences, report.failure
    first = report.differences[0]
    return f"step {first.step} {first.kind} {first.layer}"


@pytest.mark.parametrize(
    ("repair", "flags", "first"),
    [
        ("sum_norm_gradients", f"{DENSE} {TP} 2 --sequence-parallel", "step 1 gradient decoder.final_layernorm"),
        ("sum_shared_key_gradient", f"{MLA} {TP} 2", "step 1 gradient decoder.layers.1"),
        ("count_query_latent_norm_once", f"{MLA} {TP} 2", "step 1 gradient decoder.layers.1"),
        ("mask_padded_vocabulary", f"{DENSE} {TP} 2 --no-patch fused-loss", "step 1 output output_layer"),
        ("keep_tied_embedding_gradient", MTP, "step 1 gradient embedding"),
    ],
    ids=lambda value: value.split()[0],
)
def test_a_repair_of_compat_switched_off(repair, flags, first):
    report = report_on(f"{flags} --no-patch compat.{repair}", faults.fusing if flags == MTP else None)
    assert first_difference(report) == first


def test_buckets_that_are_reduced_out_of_order():
    """An expert is chunked on one rank and not on the other. Its two matrices are of one size, so a swap is silent."""
    chunks = "--set engine.feed_forward_chunk_tokens=16 --set engine.feed_forward_serial_backward=true"
    flags = f"{EXPERTS} {chunks} --set megatron.swiglu=false --overlap-grad-reduce --ddp-bucket-size 1"
    assert (
        first_difference(report_on(f"{flags} --no-patch compat.order_buckets", world_size=2, steps=4))
        == "step 2 gradient decoder.layers.1"
    )


def test_pytorchs_own_16_bit_sums_on_a_cpu(short_documents):
    flags = f"{DENSE} --num-layers 1 --normalization LayerNorm --bf16 --seq-length 1024 --data-path {short_documents}"
    assert_equivalent(f"{BATCH} {flags}")
    assert first_difference(report_on(f"{flags} --no-patch cpu.sum_gradients_in_fp32")).startswith("step 1 gradient")


def _norm_in_the_plain_model(gradient):
    from megatron.core import utils

    with apply(["cpu"]):
        return float(utils.local_multi_tensor_l2_norm(None, None, [[gradient]], False)[0])


def test_the_plain_models_norm_of_a_large_gradient_is_exact():
    """PyTorch's own would be further off than the tolerance, and a job on a GPU would differ for it."""
    gradient = torch.randn(1 << 21) ** 2
    exact = pytest.approx(float(gradient.double().norm()), rel=2e-7)
    assert in_a_process(_norm_in_the_plain_model, gradient) == exact


@pytest.mark.parametrize(
    ("patch", "flags", "world", "first"),
    [
        (faults.no_all_reduce, f"{DENSE} {TP} 2", 2, "step 1 output decoder.layers.1"),
        (faults.shifted_rotary, f"{DENSE} {CP} 2 --patch ulysses", 2, "step 1 output decoder.layers.0"),
        (faults.leaking_state, PACKED_KDA, 1, "step 1 output decoder.layers.2"),
        (faults.scaled_gradient(1.25, 2), f"{DENSE} --bf16", 1, "step 2 gradient decoder.layers.1"),
        (faults.scaled_gradient(math.nan), DENSE, 1, "step 1 gradient decoder.layers.1"),
        (faults.stuck_weight, f"{DENSE} --lr 1e-6", 1, "step 1 update decoder.layers.0"),
        (faults.stale_weights, f"{DENSE} --use-distributed-optimizer", 2, "step 2 weight output_layer"),
        (faults.wrong_experts, EXPERTS, 1, "step 1 routes decoder.layers.1"),
        (faults.same_samples, DENSE, 2, "step 1 input None"),
        (faults.coarse_logits, DENSE, 1, "step 1 output output_layer"),
        (faults.no_norm, f"{DENSE} --clip-grad 100", 1, "step 1 norm None"),
        (faults.lost_weight, DENSE, 1, "step 1 shape decoder.layers.1"),
    ],
    ids=lambda value: getattr(value, "name", ""),
)
def test_a_planted_fault(patch, flags, world, first):
    assert first_difference(report_on(flags, patch, world_size=world)) == first


def test_what_only_one_side_shows_is_listed():
    report = report_on(EXPERTS, faults.no_experts)
    assert first_difference(report) == "step 1 output decoder.layers.1"
    assert report.uncompared == [f"decoder.layers.1.mlp.router ({kind})" for kind in ("output", "routes")]


@pytest.mark.parametrize(
    ("patch", "message"),
    [(faults.wrong_experts, "never fired"), (faults.own_dropout, "hidden_dropout=0, and a script")],
)
def test_a_comparison_that_would_say_nothing_is_refused(patch, message):
    with pytest.raises(ConfigError, match=message):
        assert_equivalent(f"{BATCH} {DENSE} --num-layers 1 --lr 1e-6", patches=[patch])


def test_blame_names_the_change_that_scales_a_gradient_by_half_a_percent():
    report = report_on(f"{DENSE} {TP} 2", faults.scaled_gradient(1.005), blame=True)
    assert first_difference(report) == "step 1 gradient decoder.layers.1"
    assert report.differences[0].error == pytest.approx(0.005, rel=0.01)
    assert report.blame.guilty == ["the patch scaled-gradient (scaled-gradient.scale)"]


def test_blame_keeps_the_axis_that_a_fault_needs():
    report = report_on(
        f"{DENSE} {TP} 2 --no-patch fused-loss,activation-checkpointing", faults.no_all_reduce, blame=True
    )
    assert [name.partition(" (")[0] for name in report.blame.guilty] == [
        "tensor parallelism",
        "the patch no-all-reduce",
    ]
