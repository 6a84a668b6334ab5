"""Whole runs on a grid against one rank. `scripts/sweep_grids.py` has every combination of the first test's kind."""

import re

import pytest
import torch

from tests.runs import CP, EP, PP, SMALL, tensors, train
from tests.tp2d.runs import MORE_HEADS, MUON, PACKED, errors, grid
from tests.training.test_layouts import ADAPTIVE, FULL_GATES, HYBRID, MLA, SERIAL, TIED
from tests.verification.test_command import verify
from tests.verification.test_shrinking import assert_shrinks

DENSE = "--recipe tiny-dense --num-layers 2"
KDA = "--recipe tiny --hybrid-layer-pattern K-+-"
EXPERTS = f"--recipe tiny-moe --hybrid-layer-pattern K-+E {MORE_HEADS}"
BIASED = f"{TIED} --normalization LayerNorm --apply-layernorm-1p"
THIRDS = f"{KDA} --hidden-size 96 --num-attention-heads 6 --linear-num-key-heads 3 --linear-num-value-heads 3"
GATED = f"{DENSE} --qk-layernorm --attention-output-gate --num-query-groups 1 --mtp-num-layers 1"
SHARDED = "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"
CHUNKS = "--set engine.feed_forward_chunk_tokens=50 --set engine.feed_forward_serial_backward=true"
SELECTIVE = "--recompute-granularity selective --recompute-modules layernorm mlp core_attn --no-patch fused-loss"
CHUNKWISE = "--linear-cp-mode chunkwise"
CASES = {
    "dense": (DENSE, "", 4, grid(2, 2)),
    "experts-cp2": (EXPERTS, f"{MUON} {PACKED}", 8, f"{grid(2, 2)} {CP} 2 {SERIAL}"),
    "experts-ep2": (EXPERTS, "", 2, f"{grid(1, 2)} {EP} 2 --expert-tensor-parallel-size 1 --patch activation-offload"),
    "full-gates": (FULL_GATES, MUON, 2, f"{grid(2, 1)} {SERIAL} {CHUNKS}"),
    "biases-pipeline": (BIASED, PACKED, 4, f"{grid(1, 2)} {PP} 2 {CHUNKS}"),
    "biases-sharded": (
        f"{TIED} --num-query-groups 8",
        f"{MUON} --use-distributed-optimizer",
        4,
        f"{grid(1, 2)} {SHARDED}",
    ),
    "mla-hybrid": (
        MLA,
        f"{MUON} --set muonclip.per_head=true",
        4,
        f"{grid(1, 2)} {CP} 2 {HYBRID} --ulysses-degree-in-cp 2",
    ),
    "mla-adaptive": (MLA, PACKED, 4, f"{grid(2, 2)} {ADAPTIVE} --ulysses-degree-in-cp 1"),
    "x3": (THIRDS, MUON, 3, grid(3, 1)),
    "y3": (THIRDS, f"{MUON} {PACKED}", 3, f"{grid(1, 3)} {CHUNKWISE} --set tp-2d.chunks=4"),
    "one-group-mtp": (GATED, "", 4, f"{grid(2, 2)} {SELECTIVE}"),
    "gdn": (
        "--recipe tiny-gdn --hybrid-layer-pattern G-* --num-layers 3 --set megatron.qk-layernorm=false "
        "--linear-num-value-heads 16",
        f"{MUON} {PACKED}",
        4,
        f"{grid(2, 2)} {CHUNKWISE}",
    ),
    "megatrons-kda": (f"{KDA}/+- --normalization LayerNorm", "", 2, grid(1, 2)),
}


@pytest.mark.parametrize("case", CASES)
def test_losses_gradients_and_updated_weights_are_one_ranks(start, short_documents, case):
    model, training, world, layout = CASES[case]
    found = errors(f"{model} {training} --data-path {short_documents}", start(model), layout, world)
    assert {key: error for key, error in found.items() if not error <= 1e-5} == {}


def _show_a_draw_in_each_norm():
    def show(module, inputs):
        if type(module).__name__ == "GridNorm":
            print(f"drew {torch.rand(()):.9f}", flush=True)

    torch.nn.modules.module.register_module_forward_pre_hook(show)


def test_a_new_model_has_equal_copies_and_each_rank_its_own_block_and_dropout(tmp_path):
    """The audit compares the copies before the first step, and after it."""
    flags = f"{KDA} {SMALL} {grid(2, 2)} --train-iters 1 --lr 0 --no-patch activation-checkpointing --save {tmp_path}"
    draws = re.findall(r"drew \S+", train(flags, 4, prepare=_show_a_draw_in_each_norm).log)
    assert len(set(draws)) == len(draws) == 4 * 2 * 5
    weight = tensors(tmp_path)["decoder.layers.1.mlp.linear_fc2.weight"]
    blocks = [block for band in weight.chunk(2) for block in band.chunk(2, 1)]
    assert len({float(block[0, 0]) for block in blocks}) == 4
    assert [float(block.std()) for block in blocks] == pytest.approx([float(weight.std())] * 4, rel=0.1)


def _norm_each_branch():
    from megatron.core.models.gpt import gpt_layer_specs

    def sandwich(training, fused):
        return lambda branch, residual, _: residual + torch.nn.functional.rms_norm(branch[0], residual.shape[-1:])

    gpt_layer_specs.get_bias_dropout_add = sandwich


def test_a_spec_that_would_misread_a_ranks_channels_is_refused():
    run = train(f"{DENSE} {SMALL} {grid(1, 2)} --train-iters 1", 2, succeeds=False, prepare=_norm_each_branch)
    assert run.statuses == [2, 2] and "cannot split a sandwich" in " ".join(run.output.split())


def test_initialized_on_the_host_it_is_the_model_of_one_rank():
    fresh = f"{DENSE} {SMALL} --use-cpu-initialization --make-vocab-size-divisible-by 1 --vocab-size 260 --mock-data"
    fresh += " --tokenizer-type NullTokenizer --train-iters 1"
    train(f"{fresh} {grid(2, 2)}", 4).assert_losses_match(train(fresh), 1e-6)


def test_verify_follows_each_layers_output_on_a_grid():
    flags = f"{EXPERTS} --seq-length 32 --micro-batch-size 1 --global-batch-size 2 {grid(2, 2)}"
    report = verify(flags, 4)
    assert report["equal"] and "decoder.layers.2" in {check["tensor"] for check in report["checks"]}


@pytest.mark.parametrize("layout", [grid(8, 4), f"{grid(4, 4)} {CP} 2 {HYBRID} --ulysses-degree-in-cp 4"])
def test_verify_shrinks_a_grid(layout):
    assert_shrinks(f"--recipe dense-1b {layout}", "cuda")
