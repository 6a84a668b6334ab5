"""A run saved on one kind of layers goes on, with its optimizer's state, on the other."""

import json
from importlib.util import find_spec

import pytest

from tests.compare import assert_close
from tests.gpu.test_te_layers import FP8, MODELS
from tests.gpu.test_training import BATCH
from tests.runs import SMALL, tensors, train
from tests.training.test_layouts import MLA
from tests.training.test_other_layers import STOCK, run_script

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not find_spec("transformer_engine"), reason="needs Transformer Engine"),
]
OURS, THEIRS = "--transformer-impl local", "--transformer-impl transformer_engine"
CASES = {
    "hybrid-adam": MODELS["hybrid"],
    "hybrid-muonclip": f"{MODELS['hybrid']} --patch muonclip",
    "experts-distributed": f"{MODELS['experts']} --use-distributed-optimizer",
    "mla": f"{MLA} --v-head-dim 16",
}


@pytest.mark.parametrize(("first", "second"), [(OURS, THEIRS), (THEIRS, OURS)], ids=["to-te", "from-te"])
@pytest.mark.parametrize("case", CASES)
def test_a_resume_on_the_other_layers_follows_the_unbroken_run(tmp_path, case, first, second):
    command = f"{CASES[case]} {BATCH} --bf16 --train-iters 6 --lr 2e-3 --save-interval 3"
    unbroken = train(f"{command} {first} --save {tmp_path}/first", gpu=True)
    resumed = train(f"{command} {second} --load {tmp_path}/first --ckpt-step 3 --save {tmp_path}/second", gpu=True)
    print(resumed.losses, unbroken.losses[3:])
    assert resumed.losses == pytest.approx(unbroken.losses[3:], rel=3e-3)
    # With a step count that restarted, Adam's steps would be too long; lost moments would show here.
    states = (tensors(tmp_path / name, "optimizer.state.exp_avg_sq.embedding.") for name in ("second", "first"))
    assert_close(*states, 6e-2)


def test_stock_megatrons_checkpoint_resumes_on_its_own_layers():
    run = train(f"--recipe {STOCK}/recipe.yaml --load {STOCK}/checkpoint {THEIRS}", gpu=True)
    assert run.losses == pytest.approx(json.loads((STOCK / "losses.json").read_text()), rel=3e-3)


@pytest.mark.parametrize(
    ("model", "first", "second"),
    [
        (f"--recipe {STOCK}/recipe.yaml", OURS, THEIRS),
        ("--recipe tiny-dense", THEIRS, OURS),
    ],
    ids=["experts-to-te", "dense-from-te"],
)
def test_a_scripts_flat_optimizer_buffers_move(tmp_path, model, first, second):
    """Under `run`, the distributed optimizer saves in Megatron's default format."""
    flags = f"--bf16 --use-distributed-optimizer --train-iters 6 --data-path {STOCK}/../manifest-v1/text {SMALL}"
    unbroken = run_script(tmp_path, model, f"{flags} {first} --save {tmp_path}/saved --save-interval 3", gpu=True)
    assert "dp_reshardable" in unbroken.output
    resumed = run_script(tmp_path, model, f"{flags} {second} --load {tmp_path}/saved --ckpt-step 3", gpu=True)
    assert resumed.losses == pytest.approx(unbroken.losses[3:], rel=3e-3)


def test_run_follows_a_script_that_builds_te_layers_itself(tmp_path):
    flags = f"--recipe {STOCK}/recipe.yaml --patch muonclip"
    spec = "--spec tests.gpu.te_spec layer --num-experts 0 --moe-layer-freq 1"
    theirs = run_script(tmp_path, flags, spec, gpu=True)
    assert "Transformer Engine's (" in theirs.output and "the model's layer spec" in theirs.output
    ours = run_script(tmp_path, flags, "--num-experts 0 --moe-layer-freq 1", gpu=True)
    assert "ours (" in ours.output and theirs.losses == pytest.approx(ours.losses, rel=3e-3)


def test_fp8_resumes_with_its_scaling_history_and_on_our_layers_without(tmp_path):
    command = f"{MODELS['experts']} {BATCH} --bf16 --train-iters 5 --lr 1e-3"
    fp8, resume = FP8["delayed"], f"--load {tmp_path} --ckpt-step 3"
    unbroken = train(f"{command} {fp8} --save {tmp_path} --save-interval 3", gpu=True)
    assert "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE=1" in unbroken.output
    trusting = {"NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE": "1"}
    assert train(f"{command} {fp8} {resume}", gpu=True, environment=trusting).losses == pytest.approx(
        unbroken.losses[3:], rel=1e-3
    )
    ours = train(f"{command} {resume} --allow-change all", gpu=True)
    assert ours.losses == pytest.approx(unbroken.losses[3:], rel=1e-2)
