"""The flags of a grid, its refusals and their advice, and its estimated traffic against what is counted."""

import json
import random
import re
from collections import Counter

import pytest

from tests.rehearsal.runs import rehearse
from tests.runs import CP, PP, TP
from tests.tp2d.runs import MORE_HEADS, grid
from yunmo_megatron.cli import main

LLAMA_405B = (
    "--recipe dense-1b --num-layers 126 --hidden-size 16384 --ffn-hidden-size 53248 --num-attention-heads 128 "
    f"--seq-length 8192 --micro-batch-size 1 --global-batch-size 64 {PP} 14 --mock-data --tokenizer-type NullTokenizer"
)


@pytest.fixture
def plan(capsys):
    def run(flags):
        status, (out, error) = main(["plan", "--device", "cuda", "--json", *flags.split()]), capsys.readouterr()
        return " ".join(error.split()) if status else json.loads(out)

    return run


@pytest.mark.parametrize(
    "flags",
    [
        grid(2, 4),
        f"{grid(2, 4)} {TP} 8 --enable-overlap-ag-with-matmul --enable-overlap-matmul-with-rs",
        f"--tp-2d --tp-y 4 {TP} 8 --sequence-parallel",
        "--patch tp-2d --set tp-2d.x=2 --set tp-2d.y=4",
    ],
)
def test_ways_to_ask_for_a_grid(plan, flags):
    layout = plan(f"--recipe tiny-dense {flags}")["layout"]
    assert (layout["world"], layout["tensor"], layout["tensor_x"], layout["tensor_y"]) == (8, 8, 2, 4)


def test_the_command_line_switches_off_a_recipes_grid(plan, tmp_path):
    (recipe := tmp_path / "mine.yaml").write_text("extends: tiny\nmegatron:\n  tp-2d: true\n  tp-x: 2\n  tp-y: 2\n")
    assert plan(f"--recipe {recipe}")["layout"]["tensor"] == 4
    assert plan(f"--recipe {recipe} --no-patch tp-2d")["layout"]["tensor"] == 1


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--tp-2d", "Add --tp-x X --tp-y Y"),
        (f"{grid(2, 2)} {TP} 2", "is not --tensor-model-parallel-size 2. Set that to 4"),
        (f"--tp-y 3 {TP} 4", "is not --tensor-model-parallel-size 4"),
        (grid(2, -1), "--tp-y (tp-2d.y) must be at least 0"),
        ("--tp-2d 4", "takes no value"),
        (f"{grid(2, 2)} --no-patch tp-2d", "switched off, but --tp-2d asks for it"),
        (grid(1, 3), "The hidden size, 64, does not divide among 3"),
        (f"{grid(2, 2)} --seq-length 6", "must be a multiple of 4"),
        (f"{grid(2, 2)} --bf16 --patch fp8", "conflicts with"),
        (f"{grid(2, 2)} --transformer-impl transformer_engine", "linear layers of its own"),
        (f"{grid(2, 2)} --optimizer muon", "Use --patch muonclip"),
        (f"{grid(2, 2)} --mlp-chunks-for-training 2", "--mlp-chunks-for-training"),
        (f"{grid(2, 2)} --hybrid-layer-pattern *-*- --enable-mhc-connections", "--enable-mhc-connections"),
    ],
)
def test_what_a_grid_cannot_serve_is_refused(plan, flags, message):
    assert message in plan(f"--recipe tiny-dense {flags}")


def test_the_nearest_layout_that_a_refusal_names_works(plan):
    rng, advised = random.Random(0), 0
    for _ in range(25):
        x, y, context = (rng.choice(sizes) for sizes in ([1, 2, 3, 8], [2, 3, 4, 8], [1, 2]))
        model = rng.choice(["tiny", "tiny-dense", "tiny-moe"])
        flags = f"--recipe {model} {grid(x, y)} {CP} {context} --world-size {x * y * context} --global-batch-size 2304"
        if isinstance(answer := plan(flags), str):
            advice = re.search(r"The nearest layout that works on \d+ ranks is (.*)\.$", answer)
            assert advice and isinstance(plan(f"{flags} {advice[1]}"), dict), (flags, answer)
            advised += 1
    assert advised > 10


def test_plan_says_when_a_grid_sends_less(plan):
    def said(ranks):
        return " ".join(plan(f"{LLAMA_405B} {TP} {ranks} --sequence-parallel")["notes"])

    assert "--tp-2d" not in said(4)
    assert "--tp-2d --tp-x 8 --tp-y 2, tensor and context parallelism send less" in said(16)
    assert "send no less" in " ".join(plan(f"{LLAMA_405B} {grid(2, 2)}")["notes"])
    answer = plan(f"{LLAMA_405B} {grid(8, 2)}")
    sent, between = answer["sent_gib_per_step"], answer["between_nodes_gib_per_step"]
    assert between["tensor_x"] == 0 < sent["tensor_x"] and between["tensor_y"] == sent["tensor_y"] > 0
    assert plan(f"{LLAMA_405B} {grid(8, 2)} --gpus-per-node 16")["between_nodes_gib_per_step"]["tensor_y"] == 0


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [("tiny-dense --num-layers 2", 0), (f"tiny --hybrid-layer-pattern K-+- {MORE_HEADS}", 0.05)],
    ids=["dense", "hybrid"],
)
def test_the_estimate_of_each_axis_is_what_a_rehearsal_counts(plan, model, tolerance):
    flags = f"--recipe {model} {grid(4, 2)} --world-size 8 --no-patch activation-checkpointing"
    counted = Counter()
    for row in rehearse(flags)["ranks"][0]["projected"]["collectives"]:
        if row["operation"] != "all_reduce":  # of the norms' sums, and of small gradients
            counted[row["group"]] += row["sent_bytes"] / 2**30
    sent = plan(flags)["sent_gib_per_step"]
    actual = [counted[group] for group in ("tensor_x", "tensor_y", "y_and_context")]
    assert [sent[axis] for axis in ("tensor_x", "tensor_y", "context")] == pytest.approx(actual, rel=tolerance or 1e-9)
