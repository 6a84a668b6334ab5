"""Stopping and going on: with the same command, at another layout, or with other settings."""

import json
import shutil
from pathlib import Path

import pytest
import torch

from tests.compare import assert_close
from tests.runs import CP, PP, SMALL, TP, tensors, train

MODEL = f"--recipe tiny --hybrid-layer-pattern K-+- {SMALL}"
MUON = "--patch muonclip --set muonclip.qk_clip_tau=0.05"
FIXTURE = Path(__file__).parent.parent / "fixtures/manifest-v1"


def assert_identical(first, second):
    first, second = tensors(first), tensors(second)
    assert first.keys() == second.keys() and any(key.startswith("optimizer") for key in first)
    assert [key for key in first if not torch.equal(first[key], second[key])] == []


@pytest.mark.parametrize("sharding", ["", "--use-distributed-optimizer"], ids=["whole", "distributed"])
@pytest.mark.parametrize("optimizer", ["", MUON, f"{MUON} --bf16"], ids=["adam", "muonclip", "muonclip-bf16"])
def test_the_same_command_goes_on_bit_for_bit(tmp_path, optimizer, sharding):
    command = f"{MODEL} {optimizer} {sharding} --hidden-dropout 0.1 --train-iters 5 --save-interval 2"
    unbroken = train(f"{command} --save {tmp_path}/unbroken", 2)
    # As a run leaves it that was killed after step 3, with step 2 saved.
    shutil.copytree(tmp_path / "unbroken", tmp_path / "broken", ignore=shutil.ignore_patterns("iter_*[45]"))
    (tmp_path / "broken/latest_checkpointed_iteration.txt").write_text("2")
    (metrics := tmp_path / "metrics").write_text("".join(json.dumps(own) + "\n" for own in unbroken.records[:3]))
    resumed = train(f"{command} --save {tmp_path}/broken", 2, metrics=metrics)
    assert "starting afresh" in unbroken.output and "Resuming from step 2" in resumed.output
    assert resumed.losses == unbroken.losses and [record["step"] for record in resumed.records] == [1, 2, 3, 4, 5]
    assert_identical(tmp_path / "unbroken", tmp_path / "broken")
    assert (tmp_path / "metrics.old").read_text().count("\n") == 3


@pytest.mark.parametrize(
    "optimizer", ["--use-distributed-optimizer", MUON, f"{MUON} --use-distributed-optimizer"], ids=range(3)
)
def test_a_checkpoint_from_tp2_cp2_goes_on_at_other_layouts(tmp_path, optimizer):
    command = f"{MODEL} {optimizer} --train-iters 4"
    first = train(f"{command} {TP} 2 {CP} 2 --patch ulysses --save {tmp_path}/first --save-interval 2", 4)
    for world, flags in ((4, f"{PP} 2 --patch kda-serial"), (1, "")):
        run = train(f"{command} {flags} --load {tmp_path}/first --ckpt-step 2 --save {tmp_path}/{world}", world)
        assert run.losses == pytest.approx(first.losses[2:], rel=1e-5)
        assert "Changed since the checkpoint: tensor-model-parallel-size, from 2 to 1" in run.output
        assert_close(*(tensors(tmp_path / name, "decoder.") for name in (str(world), "first")), 1e-3)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder, command = tmp_path_factory.mktemp("saved"), f"{MODEL} {MUON} --train-iters 4 --save-interval 1"
    train(f"{command} --exit-interval 2 --save {folder}")
    return folder, command


@pytest.fixture
def folder_and_command(saved, tmp_path):
    return shutil.copytree(saved[0], tmp_path / "copy"), f"{saved[1]} --save {tmp_path}/copy"


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("--ffn-hidden-size 128", "ffn-hidden-size: was 192, now 128"),
        ("--set model.mla_rotary=true", "model.mla_rotary: was false, now true"),
        ("--set muonclip.momentum=0.9", "muonclip.momentum: was 0.95, now 0.9"),
        ("--use-distributed-optimizer", "--no-load-optim"),
        ("--dataloader-type cyclic", "dataloader-type"),
        ("--patch rotary-variable-seq --set rotary-variable-seq.lengths=1:16", 'lengths: was "", now "1:16"'),
        ("--non-persistent-save-interval 1", "would not find"),
    ],
)
def test_a_change_of_the_maths_is_refused_and_overwrites_nothing(folder_and_command, change, message):
    folder, command = folder_and_command
    before = contents(folder)
    assert message in train(f"{command} {change}", succeeds=False).output and contents(folder) == before


@pytest.mark.parametrize(
    ("optimizer", "names"),
    [("--use-distributed-optimizer", "adam-beta2,lr"), (MUON, "muonclip.adamw_betas,muonclip.lr")],
    ids=["adam", "muonclip"],
)
def test_an_allowed_change_takes_effect_on_the_state_that_was_saved(tmp_path, optimizer, names):
    command = f"{MODEL} {optimizer} --lr-decay-style constant --lr-warmup-iters 0 --save {tmp_path}"
    train(f"{command} --train-iters 2")
    before, command = tensors(tmp_path), f"{command} --train-iters 3 --lr 1e-9 --adam-beta2 0.99999999"
    assert f"--allow-change {names}" in train(command, succeeds=False).output
    assert [record["lr"] for record in train(f"{command} --allow-change {names}").records] == [1e-9]
    still = [key for key in before if "exp_avg_sq" in key or (key.endswith("linear_fc1.weight") and "optim" not in key)]
    assert_close(*({key: own[key] for key in still} for own in (tensors(tmp_path), before)), 1e-5)


def test_a_group_with_a_rate_of_its_own_keeps_it(tmp_path):
    command = f"{MODEL} --decoupled-lr 0.05 --decoupled-min-lr 0 --train-iters 4"
    unbroken = train(f"{command} --save {tmp_path} --save-interval 2")
    assert train(f"{command} --load {tmp_path} --ckpt-step 2").losses == unbroken.losses[2:]


@pytest.mark.parametrize(
    ("flags", "steps"),
    [
        ("--no-load-optim --use-distributed-optimizer", [3]),
        ("--ckpt-step 1", [2, 3]),
        ("--override-ckpt-iteration 0", [1, 2, 3]),
    ],
)
def test_a_flag_about_loading_applies_once_and_not_at_each_restart(folder_and_command, flags, steps):
    command = f"{folder_and_command[1]} {flags}"
    assert [record["step"] for record in train(f"{command} --exit-interval 3").records] == steps
    restart = train(command)
    assert [record["step"] for record in restart.records] == [4]
    assert f"Not applied again on a restart: {flags.split()[0]}." in restart.output


def cut_a_file(folder):
    path = next(folder.glob("iter_*2/*.distcp"))
    path.write_bytes(path.read_bytes()[:-9])


def flip_a_bit(folder):
    path = next(folder.glob("iter_*2/*.distcp"))
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (cut_a_file, "echo 1 >"),
        (flip_a_bit, "does not match its checksum"),
        (lambda folder: shutil.rmtree(folder / "iter_0000002"), "which is missing"),
        (lambda folder: (folder / "latest_checkpointed_iteration.txt").write_text(""), "is corrupt"),
        (lambda folder: next(folder.glob("iter_*2/yunmo*")).write_text('{"format": "yunmo-manifest-v9"}'), "Upgrade"),
    ],
    ids=["truncated", "bit", "missing", "tracker", "format"],
)
def test_a_damaged_checkpoint_is_an_error_and_never_a_fresh_start(folder_and_command, damage, message):
    folder, command = folder_and_command
    damage(folder)
    run = train(command, succeeds=False)
    assert run.statuses == [2] and message in run.output and not run.records


def test_an_empty_load_is_an_error_unless_it_is_the_save_folder(tmp_path):
    command = f"{MODEL} --train-iters 1 --load {tmp_path}"
    assert "holds no checkpoint" in train(f"{command} --save {tmp_path}/other", succeeds=False).output
    assert "starting afresh" in train(f"{command} --save {tmp_path}").output


def test_the_advice_for_a_load_of_one_steps_folder_works(start):
    flags = f"--recipe tiny-dense {SMALL} --train-iters 1 --finetune"
    refused = train(f"{flags} --load {start('--recipe tiny-dense')}/iter_0000003", succeeds=False)
    advice = refused.output.partition("iter_* folders: ")[2].strip().removesuffix(".")
    assert "iter_0000003" in train(f"{flags} {advice}").output


def test_a_checkpoint_without_a_manifest_loads(folder_and_command):
    folder, command = folder_and_command
    expected = train(command.rpartition("--save")[0] + f"--load {folder}").losses
    for path in folder.glob("*/yunmo_manifest.json"):
        path.unlink()
    run = train(command)
    assert "no manifest" in run.output and run.losses == expected and len(expected) == 2


def test_forgetting_the_optimizer_or_the_data_is_refused_as_just_that(folder_and_command):
    output = train(folder_and_command[1].replace(MUON, ""), succeeds=False).output
    assert "it is that of muonclip, and this run has adam" in output and "--no-load-optim" in output
    forgotten = f"--recipe {FIXTURE}/recipe.yaml --load {FIXTURE}/checkpoint --set megatron.data-path=null"
    assert "--allow-change data-path" in train(forgotten, succeeds=False).output


def test_the_stored_checkpoint_recipe_and_dataset_of_the_first_formats_resume():
    expected = json.loads((FIXTURE / "losses.json").read_text())
    assert train(f"--recipe {FIXTURE}/recipe.yaml --load {FIXTURE}/checkpoint").losses == pytest.approx(expected, 1e-5)
