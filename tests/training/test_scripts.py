"""`run` keeps a user's own script as safe as `train` keeps its run."""

import json
from pathlib import Path

import pytest

from tests.runs import CP, TP, Run, cached_train, train, yunmo
from yunmo_megatron.checkpoints.files import MANIFEST, latest_checkpoint
from yunmo_megatron.training.metrics import read_metrics

SCRIPT = Path(__file__).parent / "scripts/own_gpt.py"
SMALL = "--seq-length 32 --micro-batch-size 2 --global-batch-size 4 --train-iters 4"
DENSE = "--recipe tiny-dense --set megatron.num-layers=1"


@pytest.fixture
def run(tmp_path, short_documents):
    def run_script(ours, arguments, world=1, status=0, **options):
        (metrics := tmp_path / "metrics").unlink(missing_ok=True)
        stock = "--vocab-size 257 --max-position-embeddings 32 --split 100,0,0 --eval-iters 0 --eval-interval 9"
        stock += f" --calculate-per-token-loss --data-path {short_documents} --data-cache-path {tmp_path}"
        statuses, output = yunmo(
            f"run {ours} --metrics {metrics} {SCRIPT} {SMALL} {stock} {arguments}", world, **options
        )
        assert statuses == [status] * world, output[-4000:]
        return Run(statuses, output, read_metrics(metrics), "")

    return run_script


def test_the_same_command_resumes_and_a_changed_model_is_refused(run, tmp_path):
    ours, saving = (
        f"{DENSE} --patch muonclip",
        f"--muon-momentum 0.8 --save {tmp_path}/run --save-interval 2 --exit-interval 2",
    )
    first = run(ours, saving)
    refused = run(ours, f"{saving} --rotary-base 77", status=2)
    assert "rotary-base: was" in refused.output and "--allow-change rotary-base" in refused.output
    assert "muonclip.momentum" in run(ours, f"{saving} --muon-momentum 0.7", status=2).output
    assert first.losses + run(ours, saving).losses == run(ours, "--muon-momentum 0.8").losses
    assert latest_checkpoint(tmp_path / "run").name == "iter_0000004"
    assert len(run(f"{ours} --allow-change rotary-base", f"{saving} --rotary-base 77 --train-iters 5").losses) == 1


def test_a_folder_goes_from_train_to_a_script_and_back(run, tmp_path, short_documents):
    flags, saving = f"{DENSE} {SMALL} --data-path {short_documents}", f"--save {tmp_path}/run --exit-interval 1"
    parts = [train(f"{flags} {saving}"), run(DENSE, f"{saving} --save-interval 9"), train(f"{flags} {saving}")]
    assert [loss for part in parts for loss in part.losses] == pytest.approx(cached_train(flags).losses[:3], rel=1e-6)


def test_a_checkpoint_with_the_first_releases_record_of_a_script_resumes(run, tmp_path):
    """That release kept a script's flags as they were typed, also those that a patch takes as its options."""
    ours, saving = (
        f"{DENSE} --patch muonclip",
        f"--muon-momentum 0.8 --save {tmp_path}/run --save-interval 2 --exit-interval 2",
    )
    run(ours, saving)
    manifest = json.loads((path := latest_checkpoint(tmp_path / "run") / MANIFEST).read_text())
    manifest["patches"]["muonclip"]["momentum"], manifest["megatron"]["muon-momentum"] = 0.95, 0.8
    path.write_text(json.dumps({k: v for k, v in manifest.items() if k not in ("command", "layers", "datasets")}))
    assert [record["step"] for record in run(ours, saving).records] == [3, 4]


def test_ranks_whose_scripts_have_other_flags_stop(tmp_path):
    statuses, output = yunmo([f"run {DENSE} {SCRIPT} --rotary-base {base}" for base in (100, 200)], 2)
    assert statuses == [2, 2] and "rotary-base" in output


def test_a_skip_under_tensor_parallelism(run, start, short_documents):
    flags = f"--load {start(DENSE)} --finetune --iterations-to-skip 2"
    expected = train(f"{DENSE} {SMALL} --data-path {short_documents} {flags}")
    run(DENSE, f"{flags} {TP} 2", 2).assert_losses_match(expected, 1e-5)


@pytest.mark.parametrize(("model", "cut"), [(DENSE, "by Megatron"), ("--recipe tiny", "by hand")])
def test_a_packed_sample_that_is_cut_whole(run, start, short_documents, model, cut):
    flags = f"--load {start(model)} --finetune --dataloader-inter-document-masking --train-iters 2"
    expected = train(f"{model} {SMALL} --data-path {short_documents} {flags}")
    ours, flags = f"{model} --patch ulysses", f"{flags} {CP} 2"
    run(ours, flags, 2, environment={"CUT": cut}).assert_losses_match(expected, 1e-5)
    if model == DENSE:
        refused = run(f"{ours} --set ulysses.script_split=document", flags, 2, status=2)
        assert "ulysses.script_split=sample" in refused.output
