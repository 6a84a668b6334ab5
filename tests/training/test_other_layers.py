"""Whose layers a run uses, and what of that can be tried without a GPU: checkpoints, and libraries that are broken."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests.compare import assert_close
from tests.runs import SMALL, Run, gradients, train, yunmo
from tests.training.test_commands import SCRIPT
from yunmo_megatron.cli import main
from yunmo_megatron.training.metrics import read_metrics

STOCK = Path(__file__).parent.parent / "fixtures/stock-te"
RESUME_STOCK = f"--recipe {STOCK}/recipe.yaml --load {STOCK}/checkpoint"


def run_script(folder, ours, arguments, *, gpu=False):
    (folder / "mine.py").write_text(SCRIPT.replace('"cpu"', '"cuda"') if gpu else SCRIPT)
    (metrics := folder / "metrics").unlink(missing_ok=True)
    arguments += " --tokenizer-type NullTokenizer --vocab-size 257 --max-position-embeddings 96 --split 100,0,0"
    arguments += f" --eval-iters 0 --eval-interval 9 --calculate-per-token-loss --data-cache-path {folder}"
    command = f"run {ours} --metrics {metrics} {folder}/mine.py {arguments} --wandb-exp-name 'two words'"
    statuses, output = yunmo(command, gpu=gpu)
    return Run(statuses, output, read_metrics(metrics) if statuses == [0] else [], "")


@pytest.mark.parametrize("world", [1, 2])
def test_stock_megatrons_checkpoint_from_transformer_engine_resumes(world):
    """It has the distributed optimizer's flat buffers, in the order of those layers."""
    expected = json.loads((STOCK / "losses.json").read_text())
    assert train(RESUME_STOCK, world).losses == pytest.approx(expected, rel=3e-3)


def test_each_conversion_of_that_checkpoint_is_needed():
    expected = json.loads((STOCK / "losses.json").read_text())
    assert train(f"{RESUME_STOCK} --no-load-optim").losses != pytest.approx(expected, rel=3e-3)
    scrambled = train(f"{RESUME_STOCK} --no-patch compat.reorder_optimizer_buffers", succeeds=False)
    assert "not finite at step 6" in scrambled.output  # weights were read as second moments
    assert not train(f"{RESUME_STOCK} --no-patch compat.skip_random_state_of_other_device", succeeds=False).losses


def test_a_load_that_fails_shows_its_cause(start, tmp_path):
    folder = shutil.copytree(start("--recipe tiny-dense"), tmp_path / "copy")
    next(folder.glob("*/yunmo_manifest.json")).unlink()
    run = train(f"--recipe tiny-dense {SMALL} --load {folder} --ffn-hidden-size 128", succeeds=False)
    assert run.statuses == [1] and "Global shape mismatch" in run.output and "linear_fc1" in run.output


@pytest.fixture
def broken_te(tmp_path):
    """As when its binary was built for another cuBLAS."""
    (tmp_path / "transformer_engine").mkdir()
    (tmp_path / "transformer_engine/__init__.py").write_text("raise OSError('libte.so:\\n undefined symbol: cublasLt')")
    return tmp_path


def test_a_transformer_engine_that_cannot_load_costs_one_line(broken_te):
    environment = os.environ | {"PYTHONPATH": f"{broken_te}:{os.environ.get('PYTHONPATH', '')}"}
    command = [sys.executable, "-m", "yunmo_megatron", "train", "--recipe", "tiny-dense", "--train-iters", "1"]
    done = subprocess.run(command, env=environment, cwd=broken_te, capture_output=True, text=True)
    (line,) = [line for line in (done.stdout + done.stderr).splitlines() if "transformer_engine" in line]
    assert done.returncode == 0 and "cannot load" in line and "undefined symbol: cublasLt" in line


@pytest.mark.parametrize(
    ("flags", "layers", "reason"),
    [
        ("--recipe kimi-linear-48b", "local", "default"),
        ("--recipe dense-1b --moe-grouped-gemm --attention-backend flash", "local", "default"),
        ("--recipe kimi-linear-48b --transformer-impl transformer_engine", "transformer_engine", "--transformer-impl"),
        ("--recipe hybrid-1b --fp8-format hybrid", "local", "default"),
        ("--recipe hybrid-1b --fp8-format hybrid --no-patch fp8", "transformer_engine", "--fp8-format"),
        ("--recipe hybrid-1b --hybrid-layer-pattern M-+-", "transformer_engine", "Mamba"),
        (
            "--recipe dense-1b --transformer-impl transformer_engine --patch ulysses --tensor-model-parallel-size 2 "
            "--context-parallel-size 8",
            "transformer_engine",
            "--transformer-impl",
        ),
    ],
)
def test_plan_says_whose_layers_and_why(broken_te, monkeypatch, capsys, flags, layers, reason):
    """Planning only looks whether the package is there."""
    monkeypatch.syspath_prepend(broken_te)
    assert main(["plan", "--json", "--device", "cuda", *flags.split()]) == 0
    plan = json.loads(capsys.readouterr().out)
    assert plan["layers"]["transformer_impl"] == plan["megatron"]["transformer-impl"] == layers
    assert reason in plan["layers"]["reason"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (
            "--fp8-format hybrid --no-patch fp8 --transformer-impl local",
            "--fp8-format needs Transformer Engine's layers",
        ),
        ("--transformer-impl transformer_engine --patch cpu", "need a GPU"),
        (
            "--transformer-impl transformer_engine --window-size 64,2 --patch ulysses --context-parallel-size 4",
            "cannot spread 2 key-value heads over TP=1 x 4 Ulysses ranks. This layout works with --set ulysses.algo="
            "hybrid_cp_algo --set ulysses.degree=2.",
        ),
    ],
)
def test_a_choice_that_cannot_work_is_refused(broken_te, monkeypatch, capsys, flags, message):
    monkeypatch.syspath_prepend(broken_te)
    assert main(["plan", "--device", "cuda", "--recipe", "tiny-dense", *flags.split()]) == 2
    assert message in capsys.readouterr().err


def test_a_flag_that_a_patch_serves_keeps_our_layers():
    run = train("--recipe tiny-dense --num-layers 1 --train-iters 1 --patch muonclip --log-max-attention-logit")
    assert "ours (" in run.output and run.records[0]["max_logit"] > 0


def test_logits_in_fp32_need_no_transformer_engine(start):
    flags, checkpoint = f"--recipe tiny-dense {SMALL} --bf16", start("--recipe tiny-dense")
    run, wide = gradients(f"{flags} --output-logit-dtype fp32", checkpoint)
    plain_run, plain = gradients(flags, checkpoint)
    assert run.losses != plain_run.losses and run.losses == pytest.approx(plain_run.losses, rel=1e-3)
    assert_close(wide, plain, 3e-2)


def test_a_scripts_run_is_checked_with_the_recipes_own_sections(tmp_path):
    run = run_script(tmp_path, "--recipe tiny", "--qk-layernorm --q-lora-rank 16 --train-iters 1")
    (status,), said = yunmo("plan --recipe tiny --qk-layernorm --q-lora-rank 16")
    assert run.statuses == [status] == [2] and said.endswith(run.output.partition("error: ")[2])
