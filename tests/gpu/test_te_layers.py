"""The patches on Transformer Engine's layers give the gradients of those layers alone."""

import functools
import json
import re
import tempfile
from functools import partial
from importlib.util import find_spec

import pytest

from tests.compare import assert_close, relative_error
from tests.gpu.test_training import BATCH, DENSE, HYBRID
from tests.runs import CP, EP, TP, tensors, train

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine"),
]

TE = "--bf16 --transformer-impl transformer_engine"
PLAIN = "--no-patch fused-loss,fused-ops,activation-checkpointing"
# Every token meets every expert, since rounding would send some tokens elsewhere, and that is no fault.
EXPERTS = "--num-experts 3 --moe-router-topk 3 --moe-ffn-hidden-size 128 --moe-router-dtype fp32"
MODELS = {"dense": DENSE, "experts": f"{DENSE} {EXPERTS}", "hybrid": f"{HYBRID} --hybrid-layer-pattern K-+E {EXPERTS}"}
CHUNKS = "--set engine.feed_forward_chunk_tokens=256"
REPLAYED_CHUNKS = f"{CHUNKS} --set engine.feed_forward_serial_backward=true"
RECOMPUTE = "--patch activation-checkpointing"
PATCHES = {
    "kda-serial": "--set engine.recurrent_segment_tokens=128",
    "chunked-ffn": REPLAYED_CHUNKS,
    "fused-loss": "--set fused-loss.chunk_tokens=384",
    "muonclip": "--patch muonclip --muon-momentum 0.9",
    "activation-checkpointing": RECOMPUTE,
    "activation-offload": f"{RECOMPUTE} --patch activation-offload",
    "rotary-variable-seq": "--patch rotary-variable-seq",
}
ALL = " ".join(PATCHES.values())
FP8 = {
    "delayed": "--fp8-format hybrid --fp8-recipe delayed --fp8-amax-history-len 16 --fp8-amax-compute-algo max",
    "blockwise": "--fp8-format e4m3 --fp8-recipe blockwise",
}
FP8 = {recipe: f"{flags} --no-patch fp8" for recipe, flags in FP8.items()}
BF16_TOLERANCE, FP8_TOLERANCE = 6e-2, 0.25


def gradients(flags, checkpoint, world=1, steps=1, **options):
    """The run, and a weighted sum of each weight's gradients over `steps` batches, from weights that stay put."""
    with tempfile.TemporaryDirectory() as folder:
        frozen = f"--load {checkpoint} --finetune --train-iters {steps} --lr 0 --clip-grad 1e9 --save {folder}"
        run = train(f"{BATCH} {flags} {frozen}", world, gpu=True, **options)
        sums = tensors(folder, "optimizer.state.exp_avg.")
        if "muonclip" in flags:
            sums |= {key: 0.1 * total for key, total in tensors(folder, "optimizer.state.momentum_buffer.").items()}
    return run, sums


plain_gradients = functools.cache(gradients)


def assert_same(result, expected, tolerance):
    print(f"largest error {max(relative_error(result[1][key], expected[1][key]) for key in expected[1]):.4f}")
    assert result[0].losses == pytest.approx(expected[0].losses, rel=tolerance / 20)
    assert_close(result[1], expected[1], tolerance)


def fired(run):
    return next(line for line in run.output.splitlines() if line.startswith("Fired: "))[7:].split(", ")


@pytest.fixture
def checkpoints(start):
    return lambda model: start(f"{MODELS[model]} --patch cpu")


@pytest.mark.parametrize("patch", PATCHES)
def test_each_patch_by_itself(checkpoints, patch):
    model = "dense" if patch == "rotary-variable-seq" else "hybrid"
    kept = {patch, "activation-checkpointing"} if patch == "activation-offload" else {patch}
    others = ",".join({"fused-loss", "fused-ops", "activation-checkpointing"} - kept)
    result = gradients(f"{MODELS[model]} {TE} {PATCHES[patch]} --no-patch {others}", checkpoints(model))
    assert patch in fired(result[0]) and "Transformer Engine's (" in result[0].output
    assert_same(result, plain_gradients(f"{MODELS[model]} {TE} {PLAIN}", checkpoints(model)), BF16_TOLERANCE)


def watch_fp8(path):
    """Records whether each call of a linear layer was in FP8, and counts the updates of the gradients' scales."""
    import torch
    from transformer_engine.pytorch.fp8 import FP8GlobalStateManager as manager

    def record(name):
        seen[name] += 1
        path.write_text(json.dumps(seen))

    def called(module, args):
        if type(module).__name__.startswith("TE") and "Linear" in type(module).__name__ and module.out_features >= 16:
            record("fp8" if manager.is_fp8_enabled() else "wide")

    def update(forward=True):
        record("forward updates" if forward else "backward updates")
        real(forward=forward)

    seen, real = (
        dict.fromkeys(["fp8", "wide", "forward updates", "backward updates"], 0),
        manager.reduce_and_update_fp8_tensors,
    )
    manager.reduce_and_update_fp8_tensors = update
    torch.nn.modules.module.register_module_forward_pre_hook(called)


LAYOUTS = {"alone": (1, ""), "nccl-tp2": (2, f"{TP} 2 --sequence-parallel"), "nccl-cp2": (2, f"{CP} 2 --patch ulysses")}


@pytest.mark.parametrize(
    ("model", "precision", "layout"),
    [
        *((model, precision, "alone") for model in MODELS for precision in ("bf16", *FP8)),
        *((model, "bf16", layout) for model in MODELS for layout in ("nccl-tp2", "nccl-cp2")),
        *(("hybrid", "delayed", layout) for layout in ("nccl-tp2", "nccl-cp2")),
    ],
)
def test_all_patches_together(checkpoints, tmp_path, model, precision, layout):
    """In FP8 it takes three steps, since delayed scaling starts from scales of one."""
    (world, flags), fp8 = LAYOUTS[layout], precision in FP8
    common, steps = f"{MODELS[model]} {TE} {FP8.get(precision, '')}", 3 if fp8 else 1
    prepare = partial(watch_fp8, tmp_path / "seen") if fp8 and world == 1 else None
    result = gradients(f"{common} {ALL} {flags}", checkpoints(model), world, steps, prepare=prepare)
    wanted = {*PATCHES, *["ulysses"] * ("ulysses" in flags)} - {
        "rotary-variable-seq" if model == "hybrid" else "kda-serial"
    }
    assert wanted <= set(fired(result[0]))
    expected = plain_gradients(f"{common} {PLAIN}", checkpoints(model), 1, steps)
    assert_same(result, expected, FP8_TOLERANCE if fp8 else BF16_TOLERANCE)
    if prepare:
        seen = json.loads((tmp_path / "seen").read_text())
        assert seen["fp8"] and not seen["wide"]
        assert precision != "delayed" or seen["forward updates"] == seen["backward updates"] == 2 * steps


def test_nccl_ulysses_with_fewer_key_value_heads_than_ranks(checkpoints, short_documents):
    common = f"{DENSE} {TE} --data-path {short_documents} --dataloader-inter-document-masking"
    result = gradients(f"{common} --patch ulysses {TP} 2 {CP} 2", checkpoints("dense"), 4)
    assert_same(result, plain_gradients(f"{common} {PLAIN}", checkpoints("dense")), BF16_TOLERANCE)


def test_nccl_packed_hybrid_in_fp8_under_context_and_expert_parallelism(start, short_documents):
    """`kimi-linear-48b`'s layout, against our layers in bf16."""
    model = f"{MODELS['hybrid']} --num-experts 2 --moe-router-topk 2 --moe-token-dispatcher-type alltoall"
    common = f"{model} --bf16 --data-path {short_documents} --dataloader-inter-document-masking --patch ulysses"
    checkpoint = start(f"{model} --patch cpu")
    result = gradients(f"{common} {FP8['blockwise']} {CP} 2 {EP} 2", checkpoint, 2)
    assert "--fp8-format" in result[0].output
    assert_same(result, gradients(common, checkpoint), FP8_TOLERANCE)


@pytest.mark.parametrize("recipe", FP8)
def test_a_replay_in_fp8_repeats_the_first_pass(start, recipe):
    """With real routing. Only what is kept differs between the two runs, so the tolerance is not FP8's."""
    model = f"{DENSE} --num-experts 8 --moe-router-topk 2 --moe-ffn-hidden-size 128 --moe-layer-freq [0,1]"
    common, checkpoint = f"{model} {TE} {FP8[recipe]} --no-patch fused-loss", start(f"{model} --patch cpu")
    kept = gradients(f"{common} {CHUNKS} --no-patch activation-checkpointing", checkpoint, steps=3)
    assert_same(gradients(f"{common} {REPLAYED_CHUNKS} {RECOMPUTE}", checkpoint, steps=3), kept, BF16_TOLERANCE)


@pytest.mark.parametrize("precision", ["bf16", "delayed"])
def test_attention_segments(checkpoints, short_documents, tmp_path, precision):
    fp8 = FP8.get(precision, "")
    common = f"{DENSE} {TE} {fp8} --data-path {short_documents} --dataloader-inter-document-masking"
    prepare = partial(watch_fp8, tmp_path / "seen")
    result = gradients(
        f"{common} {RECOMPUTE} --set attention-init.segment_tokens=300", checkpoints("dense"), 1, 3, prepare=prepare
    )
    expected = gradients(f"{common} {PLAIN}", checkpoints("dense"), 1, 3)
    assert_same(result, expected, FP8_TOLERANCE if fp8 else BF16_TOLERANCE)
    seen = json.loads((tmp_path / "seen").read_text())
    assert (
        (seen["wide"], seen["backward updates"]) == (0, 6) if fp8 else "mixer and MLP by segments" in result[0].output
    )


PRECISION_CONFIG = """
configs:
  wide: {transformer_engine_config_type: TEQuantizationParams, training_recipe: {}}
matchers:
  all: {config: wide, type: glob, pattern: "*", enabled: true}
"""


def test_chunks_under_a_precision_config_add_up_their_gradients(checkpoints, tmp_path):
    """Any such file makes the layers overwrite `main_grad` in a step's first call."""
    (tmp_path / "precision.yaml").write_text(PRECISION_CONFIG)
    flags = f"{DENSE} --bf16 --te-precision-config-file {tmp_path}/precision.yaml {CHUNKS}"
    expected = plain_gradients(f"{DENSE} {TE} {PLAIN}", checkpoints("dense"))
    assert_same(gradients(flags, checkpoints("dense")), expected, BF16_TOLERANCE)


def test_a_recompute_under_the_graph_safe_tracker_draws_the_first_masks(checkpoints):
    common = f"{DENSE} {TE} --te-rng-tracker --attention-dropout 0.3 --hidden-dropout 0.3"
    expected = gradients(f"{common} {PLAIN}", checkpoints("dense"))
    assert_same(gradients(f"{common} {RECOMPUTE}", checkpoints("dense")), expected, BF16_TOLERANCE)


@pytest.mark.parametrize("core", ["", "--window-size 511,1"], ids=["our-core", "their-core"])
def test_the_clip_acts_as_on_our_layers(checkpoints, core):
    common = f"{DENSE} {BATCH} --bf16 --patch muonclip --set muonclip.qk_clip_tau=2 --train-iters 5"
    common += f" --load {checkpoints('dense')} --finetune --allow-change window-size"
    ours, theirs = train(common, gpu=True), train(f"{common} {TE} {core}", gpu=True)
    assert ours.records[0]["clipped_heads"] > 0 and ("Transformer Engine's core attention (" in theirs.output) == bool(
        core
    )
    theirs.assert_losses_match(ours, 3e-3)
    assert [r["max_logit"] for r in theirs.records] == pytest.approx([r["max_logit"] for r in ours.records], rel=0.05)


def test_a_run_says_which_patches_and_changes_are_idle(checkpoints):
    run = gradients(f"{DENSE} {TE}", checkpoints("dense"))[0]
    idle = dict(re.findall(r"^Idle: (\S+) \((.*)\)$", run.output, re.MULTILINE))
    print(fired(run), idle)
    assert "attention-init" not in fired(run)
    assert idle["attention-init.fused_core_attention"] == "Transformer Engine's core attention stays"
    assert {f"fused-ops.{name}" for name in ("swiglu_in_products", "fused_adam", "rotary_kernel")} <= idle.keys()
