"""Saves: summed as they are written, in the background, cut short, and pruned."""

import math
import os
import random
import shutil
import sys
import threading
from functools import partial

import pytest

from tests.runs import EP, PP, train
from tests.training.test_bad_steps import BATCH, D, not_finite
from tests.training.test_resume import MUON, assert_identical
from yunmo_megatron.checkpoints import files
from yunmo_megatron.checkpoints.pruning import spare_steps


def steps_in(folder):
    return [files.step_of(path) for path in files.complete_checkpoints(folder)]


def assert_whole(checkpoint):
    manifest = files.read_manifest(checkpoint)
    assert list(manifest["files"]) == files.data_files(checkpoint)
    files.check_sums(checkpoint, manifest, files.checksums(checkpoint, manifest["files"]))


def forbid_reading_tensors():
    def hook(event, args):
        if event == "open" and str(args[0]).endswith((".distcp", "_rng.pt", "_optim.pt")):
            assert args[2] & os.O_WRONLY, f"read {args[0]}"

    sys.addaudithook(hook)


@pytest.mark.parametrize("flags", ["", "--async-save --dist-ckpt-workers 2", "--ckpt-format torch"])
def test_no_rank_reads_back_what_was_written(tmp_path, flags):
    command = f"{D} --train-iters 1 --use-distributed-optimizer --save {tmp_path} {flags}"
    train(command, 2, prepare=forbid_reading_tensors)
    assert_whole(files.latest_checkpoint(tmp_path))


def write_once_step_4_has_begun():
    import torch
    from megatron.training.global_vars import get_train_state

    begun = threading.Event()
    torch.nn.modules.module.register_module_forward_pre_hook(
        lambda *_: begun.set() if get_train_state().iteration == 3 else None
    )

    def hook(event, args):
        if event == "open" and str(args[0]).endswith(".distcp"):
            assert begun.wait(60)

    sys.addaudithook(hook)


@pytest.mark.parametrize(
    "model",
    [f"{D} {PP} 2", f"--recipe tiny-moe --hybrid-layer-pattern KE+E {BATCH} {EP} 2 {MUON} --bf16"],
    ids=["pipeline", "experts"],
)
def test_an_asynchronous_save_holds_its_own_step_though_training_went_on(tmp_path, model):
    command = f"{model} --use-distributed-optimizer --train-iters 4 --save-interval 2"
    first = train(f"{command} --async-save --save {tmp_path}/first", 2, prepare=write_once_step_4_has_begun)
    assert files.read_manifest(tmp_path / "first/iter_0000002")["tokens"] == first.records[1]["tokens"]
    resumed = train(f"{command} --load {tmp_path}/first --ckpt-step 2 --save {tmp_path}/plain", 2)
    assert resumed.losses == first.losses[2:]
    assert_identical(tmp_path / "first", tmp_path / "plain")


def copy_before_each_change(folder, copies):
    """Each copy is what a kill at that moment would leave."""
    busy, inside = threading.Lock(), threading.local()

    def hook(event, args):
        changes = event in ("os.rename", "os.remove", "os.rmdir") or (event == "open" and args[2] & os.O_CREAT)
        if changes and str(args[0]).startswith(str(folder)) and not vars(inside):
            with busy:
                inside.copying = True
                passing = shutil.ignore_patterns(".yunmo_removed*", ".yunmo_lock*")
                shutil.copytree(folder, copies / f"{len(os.listdir(copies)):03d}", ignore=passing)
                del inside.copying

    sys.addaudithook(hook)


@pytest.mark.parametrize("flags", ["", "--async-save"])
def test_at_every_moment_of_saving_and_pruning_the_last_checkpoint_is_whole(tmp_path, flags):
    (copies := tmp_path / "copies").mkdir()
    command = f"{D} --train-iters 3 --save-interval 1 --keep-checkpoints 1 --save {tmp_path}/run {flags}"
    train(command, prepare=partial(copy_before_each_change, tmp_path / "run", copies))
    latest = [files.latest_checkpoint(copy) for copy in sorted(copies.iterdir())]
    steps = [files.step_of(checkpoint) if checkpoint else 0 for checkpoint in latest]
    assert steps == sorted(steps) and {*steps} == {0, 1, 2, 3} and len(steps) > 20
    for checkpoint in (path for copy in copies.iterdir() for path in files.complete_checkpoints(copy)):
        assert_whole(checkpoint)
    assert [path.name for path in (tmp_path / "run").iterdir() if path.is_dir()] == ["iter_0000003"]


def test_a_checkpoint_that_no_sound_step_has_followed_replaces_none(tmp_path):
    command = f"{D} --train-iters 9 --save-interval 2 --keep-checkpoints 1 --save {tmp_path} --on-bad-step skip"
    train(f"{command} --max-bad-steps 3", prepare=not_finite(7, 8, 9), succeeds=False)
    assert steps_in(tmp_path) == [4, 6, 8]


def test_pruning_spares_the_newest_the_last_good_and_the_retained():
    rng = random.Random(0)
    for _ in range(500):
        steps, keep = sorted(rng.sample(range(1, 30), rng.randint(1, 9))), rng.randint(1, 3)
        good_before, every = rng.randint(0, 31), rng.choice([None, 5])
        last_good = [step for step in steps if step < good_before][-1:] or [-math.inf]
        needed = {*steps[-keep:], *(step for step in steps if step >= last_good[0] or (every and step % 5 == 0))}
        assert {*steps} - {*spare_steps(steps, keep, good_before, every)} == needed
