"""The patch on real Megatron ranks.

One flipped rounding sets off others, so two correct FP8 runs can differ by almost FP8's whole error. Layouts are
therefore compared `unrounded`: with all of the patch at work, but fp32 as its format, it must match a run without it.
"""

import collections
import json
import math
from dataclasses import replace

import pytest
import torch

from tests.compare import assert_close
from tests.fp8 import oracle
from tests.runs import CP, EP, PP, SMALL, TP, cached_gradients, cached_train, gradients, tensors, train
from tests.training.test_other_layers import run_script
from yunmo_megatron.fp8 import norm, operands, quantizer

MOE = "--recipe tiny-moe --hybrid-layer-pattern K-+E"
DENSE = "--recipe tiny-dense --num-layers 2"
BIASED = f"{DENSE} --set megatron.disable-bias-linear=false --set megatron.untie-embeddings-and-output-weights=false"
SP = f"{TP} 2 --sequence-parallel"
BLOCKS = "--fp8-recipe blockwise"
SEGMENTS = "--set engine.recurrent_segment_tokens=64"
CHUNKS = "--set engine.feed_forward_chunk_tokens=40"
PADDED = "--moe-token-dispatcher-type alltoall --moe-router-padding-for-quantization --moe-router-padding-for-fp8"
LARGE = "linear_qkv", "linear_proj", "linear_fc1", "linear_fc2", "in_proj", "out_proj"
LARGE += "linear_q_proj", "linear_kv_down_proj", "linear_kv_up_proj"


def unrounded():
    operands.E4M3, operands.E5M2 = (replace(form, dtype=torch.float32) for form in (operands.E4M3, operands.E5M2))


@pytest.mark.parametrize(
    ("model", "world", "flags"),
    [
        (MOE, 2, f"{SP} {BLOCKS} --fp8-output-proj"),
        (MOE, 2, f"{SP} {SEGMENTS} {EP} 2 --expert-tensor-parallel-size 1 --no-patch activation-checkpointing"),
        (MOE, 2, f"{CP} 2 {EP} 2 --patch ulysses --set ulysses.kda_mode=chunkwise {PADDED}"),
        (MOE, 2, f"{PP} 2 {CHUNKS} --set engine.feed_forward_serial_backward=true {SEGMENTS}"),
        (MOE, 2, f"{CHUNKS} --overlap-grad-reduce --moe-shared-expert-overlap --moe-token-dispatcher-type alltoall"),
        (DENSE, 2, f"{SP} --fp8-output-proj --set fused-loss.chunk_tokens=50"),
        (DENSE, 2, f"{TP} 2"),
        (f"{DENSE} --apply-layernorm-1p", 2, SP),
        (BIASED, 2, f"{SP} --fp8-output-proj"),
    ],
)
def test_unrounded_gradients_match_one_plain_rank(start, model, world, flags):
    expected_run, expected = cached_gradients(f"{model} {SMALL}", start(model))
    run, actual = gradients(f"{model} {SMALL} --patch fp8 {flags}", start(model), world, prepare=unrounded)
    assert "fp8_underflow" in run.records[0]
    run.assert_losses_match(expected_run, 1e-6)
    assert_close(actual, expected, 1e-5)


def unrounded_and_unsorted():
    """With the hooks by which `fused-ops` goes round the dispatcher on a GPU."""
    from tests.fused import plain_products
    from yunmo_patches import attention_init, fused_ops

    attention_init.patch.options |= fused_ops.patch.options
    attention_init.patch.include(fused_ops.experts.changes)
    plain_products.install()
    unrounded()


@pytest.mark.parametrize(
    ("world", "flags"),
    [
        (1, "--no-patch activation-checkpointing"),
        (2, f"{EP} 2 --moe-token-dispatcher-type alltoall --overlap-grad-reduce"),
    ],
)
def test_unrounded_experts_on_unsorted_rows(start, world, flags):
    run, actual = gradients(f"{MOE} {SMALL} --patch fp8 {flags}", start(MOE), world, prepare=unrounded_and_unsorted)
    assert "gathered as they are quantized" in " ".join(run.output.replace("│", " ").split())
    assert "the dispatcher sorts" not in run.output
    assert_close(actual, cached_gradients(f"{MOE} {SMALL}", start(MOE))[1], 1e-5)


def test_unrounded_packed_documents_by_segments(start, short_documents):
    packed = f"{DENSE} {SMALL} --data-path {short_documents} --dataloader-inter-document-masking"
    flags = "--patch fp8 --set attention-init.segment_tokens=50"
    actual = gradients(f"{packed} {flags}", start(DENSE), prepare=unrounded)[1]
    assert_close(actual, gradients(packed, start(DENSE))[1], 1e-5)


def test_unrounded_steps_follow_the_weights_that_muonclip_writes(start):
    """A quantized weight that outlived its step, or was read before its all-gather, would show from the second."""
    steps = f"{MOE} {SMALL} --patch muonclip --lr 1e-2 --load {start(MOE)} --finetune --train-iters 3"
    sharded = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
    run = train(f"{steps} {sharded} --patch fp8 --micro-batch-size 1", 2, prepare=unrounded)
    run.assert_losses_match(cached_train(steps), 1e-4)


class ByDefinition:
    """In place of the patch, a hook on each large projection gives the oracle's product."""

    def __init__(self, recipe):
        self.recipe = recipe

    def __call__(self):
        def multiply(linear, inputs, result):
            out = oracle.Linear.apply(inputs[0].flatten(0, -2), linear.weight, self.recipe)
            return out.float().view_as(result[0]), result[1]

        def attach(parent, name, child):
            if name in LARGE:
                child.register_forward_hook(multiply)

        torch.nn.modules.module.register_module_module_registration_hook(attach)


@pytest.mark.parametrize(
    ("model", "recipe", "flags"),
    [(DENSE, "hybrid", ""), (DENSE, "tensorwise", "--fp8-format e4m3"), (MOE, "blockwise", BLOCKS)],
)
def test_gradients_are_those_of_the_definition(start, model, recipe, flags):
    short = f"{model} --seq-length 16 --micro-batch-size 1 --global-batch-size 2"  # so that no rounding flips
    expected = gradients(short, start(model), prepare=ByDefinition(recipe))[1]
    actual = gradients(f"{short} --patch fp8 {flags}", start(model))[1]
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize(("flags", "form"), [("--patch fp8", "E4M3"), ("--fp8-format hybrid", "E5M2")])
def test_a_restart_and_recompute_change_no_bit_and_checkpoints_move(start, tmp_path, flags, form):
    plain = f"{MOE} {SMALL} --bf16 --patch muonclip --train-iters 4"
    in_fp8, folder = f"{plain} {flags}", tmp_path / "parts"
    whole = train(f"{in_fp8} --no-patch activation-checkpointing --save {tmp_path / 'whole'}")
    parts = [train(f"{in_fp8} --save {folder} {stop}") for stop in ("--exit-interval 2", "")]
    assert parts[0].losses + parts[1].losses == whole.losses
    assert_close(tensors(folder), tensors(tmp_path / "whole"), 0)
    assert f"gradients in {form}" in whole.output
    assert all(0 < record["fp8_underflow"] < 0.01 for record in whole.records)
    assert whole.records[0]["fp8_requantized"] > whole.records[-1]["fp8_requantized"]
    back = f"{plain} --load {folder} --ckpt-step 2"
    assert "--allow-change fp8" in train(back, succeeds=False).output
    in_bf16 = train(f"{back} --allow-change fp8 --save {tmp_path / 'bf16'} --exit-interval 3")
    again = train(f"{in_fp8} --load {tmp_path / 'bf16'} --allow-change fp8")
    assert in_bf16.losses[0] != whole.losses[2]
    assert in_bf16.losses + again.losses == pytest.approx(whole.losses[2:], rel=2e-3)


def test_a_run_that_was_in_transformer_engines_fp8_goes_on_in_ours(tmp_path):
    flags = f"--recipe tiny-dense {SMALL} --num-layers 1 --bf16 --train-iters 2 --save {tmp_path}"
    train(f"{flags} --exit-interval 1")
    for path in tmp_path.rglob("yunmo_manifest.json"):
        manifest = json.loads(path.read_text())
        manifest["megatron"]["fp8-format"] = "hybrid"
        path.write_text(json.dumps(manifest))
    assert "fp8_underflow" in train(f"{flags} --fp8-format hybrid").records[0]


def test_a_scripts_own_flags_choose_the_recipe(tmp_path, short_documents):
    flags = f"{SMALL} --num-layers 1 --train-iters 2 --fp8-format e4m3 --fp8-recipe blockwise --fp8-output-proj"
    flags += f" --data-path {short_documents}"
    run = run_script(tmp_path, "--recipe tiny-dense --patch fp8", flags)
    assert "blockwise" in run.output
    assert run.losses == pytest.approx(train(f"--recipe tiny-dense --patch fp8 {flags}").losses, rel=1e-6)


def count_the_work():
    counts, quantize, computed = collections.Counter(), quantizer.Quantizer.quantize, norm.DeferredNorm.computed

    def counted(self, source, rows, weight, role, *args, **kwargs):
        counts[f"{role} {type(source).__name__}"] += 1
        print("WORK", json.dumps(counts))
        return quantize(self, source, rows, weight, role, *args, **kwargs)

    quantizer.Quantizer.quantize = counted
    norm.DeferredNorm.computed = lambda self: counts.update(["norm in bf16"]) or computed(self)


def test_weights_are_quantized_once_a_step_and_norms_and_swiglu_write_only_fp8():
    flags = "--num-layers 3 --first-last-layers-bf16 --no-patch activation-checkpointing --fp8-margin 1"
    run = train(f"{DENSE} {SMALL} --patch fp8 {flags} --train-iters 2", prepare=count_the_work)
    work = json.loads((run.output + run.log).rpartition("WORK")[2].splitlines()[0])
    each_micro_batch = {"input Normalized": 2, "input Matrices": 1, "input Swiglu": 1}
    each_micro_batch |= {"gradient Matrices": 3, "gradient SwigluGradient": 1}
    assert work == {"weight Matrices": 2 * 4} | {name: 2 * 2 * count for name, count in each_micro_batch.items()}
    assert "--fp8-margin" in run.output


def poison_one_activation():
    from yunmo_patches.mcore.attention.core import CoreAttention

    def poison(module, inputs, result):
        if isinstance(module, CoreAttention):
            return result.flatten().index_fill(0, torch.tensor([5]), math.inf).view_as(result)

    torch.nn.modules.module.register_module_forward_hook(poison)


def test_an_infinite_activation_stops_the_run():
    run = train(f"{DENSE} {SMALL} --patch fp8 --train-iters 1", prepare=poison_one_activation, succeeds=False)
    assert "not finite" in run.output
