"""One job to a folder; and data that has changed, or that cannot be trained on, is named."""

import os
import shutil
import signal
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from tests.conftest import cut_text
from tests.runs import train, yunmo
from yunmo_megatron import ConfigError
from yunmo_megatron.checkpoints import lock
from yunmo_megatron.checkpoints.files import latest_checkpoint
from yunmo_megatron.data.indexed import dataset_writer

D = "--recipe tiny-dense --num-layers 1 --seq-length 32 --global-batch-size 2 --train-iters 3"


def in_step_2(action):
    import torch
    from megatron.training.global_vars import get_train_state

    def hook(module, args):
        if get_train_state().iteration == 1:
            handle.remove()
            action()

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)


def wait_for(path):
    deadline = time.monotonic() + 120
    while not path.exists():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def test_a_second_job_is_refused_and_loses_the_first_nothing(tmp_path):
    command, metrics = f"{D} --save {tmp_path}/run --save-interval 1", tmp_path / "metrics"
    waits = partial(in_step_2, partial(wait_for, tmp_path / "go"))
    with ThreadPoolExecutor() as pool:
        first = pool.submit(train, command, prepare=waits, metrics=metrics, environment={"SLURM_JOB_NAME": "big-run"})
        wait_for(tmp_path / "run/latest_checkpointed_iteration.txt")
        second = train(f"{command} --micro-batch-size 1", 2, succeeds=False, metrics=metrics)
        (tmp_path / "go").touch()
    assert second.statuses == [2, 2] and "the job big-run" in second.output and socket.gethostname() in second.output
    assert len(first.result().losses) == 3 and not list((tmp_path / "run").glob(".yunmo*"))


def test_a_killed_jobs_lock_is_no_obstacle(tmp_path):
    command = f"{D} --save {tmp_path} --save-interval 1"
    assert train(command, succeeds=False, prepare=partial(in_step_2, die)).statuses == [None]
    assert (tmp_path / lock.LOCK).exists() and len(train(command).losses) == 2


def test_the_lock_of_a_job_on_another_host_holds_until_it_is_no_longer_touched(tmp_path, monkeypatch):
    monkeypatch.setattr(lock, "LEASE_SECONDS", 1.0)
    with lock.FolderLock(tmp_path):
        foreign = (tmp_path / lock.LOCK).read_text().replace(socket.gethostname(), "node7")
    (tmp_path / lock.LOCK).write_text(foreign)
    with ThreadPoolExecutor() as pool:
        second = pool.submit(lock.FolderLock(tmp_path).__enter__)
        while not second.done():
            (tmp_path / lock.LOCK).touch()
            time.sleep(0.02)
    with pytest.raises(ConfigError, match="on node7"):
        second.result()
    with lock.FolderLock(tmp_path) as taken:
        taken.require_held()


def test_a_job_that_has_lost_its_folder_saves_nothing_more(tmp_path):
    loses = partial(in_step_2, (tmp_path / lock.LOCK).unlink)
    run = train(f"{D} --save {tmp_path} --save-interval 1", succeeds=False, prepare=loses)
    assert "no longer holds" in run.output and latest_checkpoint(tmp_path).name == "iter_0000001"


def test_a_folder_that_cannot_be_written_is_found_at_the_start():
    run = train(f"{D} --save /proc/run", succeeds=False)
    assert run.statuses == [2] and "Cannot write to --save" in run.output


def test_a_dataset_that_was_prepared_again_is_named(tmp_path):
    data = cut_text(tmp_path, [40])
    command = f"{D} --data-path {data} --save {tmp_path}/run --exit-interval 1"
    train(command)
    shutil.move(shutil.copy(f"{data}.bin", tmp_path / "copy"), f"{data}.bin")  # a copy is no change
    assert len(train(command).losses) == 1
    cut_text(tmp_path, [50])
    refused = train(command, succeeds=False)
    assert refused.statuses == [2] and str(data) in refused.output and "--allow-change datasets" in refused.output
    assert len(train(f"{command} --allow-change datasets").losses) == 1


def write_ids(prefix, ids, lengths):
    with dataset_writer(prefix, 1 << 20) as writer:
        writer.add(ids, np.array(lengths))
        writer.finish({})
    os.remove(f"{prefix}.yunmo.json")
    return f"--data-path {prefix} --vocab-size 257"


@pytest.mark.parametrize(("wrong", "message"), [(-1, "a negative token id"), (257, "token id 257")])
def test_an_id_out_of_range_is_refused(tmp_path, wrong, message):
    """By `plan` if the sample shows it, and else at the batch that holds it."""
    ids = np.ones(1 << 20, np.int32)
    ids[1 << 14 : 1 << 16] = wrong  # between the first two blocks of the sample
    flags = f"{D} {write_ids(tmp_path / 'large', ids, [1 << 20])} --global-batch-size 200 --micro-batch-size 200"
    assert yunmo(f"plan {flags}")[0] == [0]
    run = train(flags, succeeds=False)
    assert run.statuses == [2] and message in run.output and not run.losses
    statuses, output = yunmo(f"plan {D} {write_ids(tmp_path / 'small', ids[16_000:17_000], [1000])}")
    assert statuses == [2] and message in output and "small" in output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--eval-iters 1 --split 100,0,0", "nothing aside for validation"),
        ("--eval-iters 1 --split 60,39,1", "leave none for test"),
        ("--split half", "as in 98,2,0"),
    ],
)
def test_an_empty_split_is_refused(tmp_path, flags, message):
    data = write_ids(tmp_path / "two", np.ones(300, np.int32), [150] * 2)
    run = train(f"{D} {data} {flags}", succeeds=False)
    assert run.statuses == [2] and message in run.output


def test_a_split_that_rounds_to_nothing_gets_a_document_of_its_own(tmp_path):
    """The last document is all twos, and the others all ones."""
    data = write_ids(tmp_path / "three", np.array([1] * 400 + [2] * 200, np.int32), [200] * 3)
    run = train(f"{D} {data} --eval-iters 1 --train-iters 12 --lr-warmup-iters 0 --lr 0.05")
    validation = float(run.output.partition("Validation loss at step 12")[2].partition(": ")[2].split()[0])
    assert "so it gets one" in run.output and run.losses[-1] < 0.5 and validation > 3


def test_a_split_without_tokens_does_not_hang(tmp_path):
    data = write_ids(tmp_path / "two", np.ones(300, np.int32), [300, 0])
    run = train(f"{D} {data} --eval-iters 1 --split 50,50", succeeds=False)
    assert run.statuses == [2] and "valid split" in run.output


def test_indices_in_a_given_cache_are_not_used_for_a_dataset_that_was_prepared_again(tmp_path):
    command = f"{D} --data-path {cut_text(tmp_path, [400])} --data-cache-path {tmp_path}/"
    train(f"{command}cache")
    cut_text(tmp_path, [50, 70])
    assert train(f"{command}cache").losses == train(f"{command}empty").losses


def test_an_edited_blend_file_is_named(tmp_path, short_documents, uneven_documents):
    command = f"{D} --data-args-path {tmp_path}/blend --save {tmp_path}/run --exit-interval 1"
    for text in ("1 {} 2 {}", "1.0 {}\n2e0 {}\n"):  # another spelling is no change
        (tmp_path / "blend").write_text(text.format(short_documents, uneven_documents))
        assert len(train(command).losses) == 1
    (tmp_path / "blend").write_text(f"1 {short_documents} 3 {uneven_documents}")
    refused = train(command, succeeds=False).output
    assert f"{tmp_path}/blend" in refused and "--allow-change datasets" in refused


def test_other_data_under_the_same_relative_path_is_named(tmp_path):
    for length in (40, 50):
        (folder := tmp_path / str(length)).mkdir()
        cut_text(folder, [length])
        command = f"{D} --data-path text --save {tmp_path}/run --exit-interval 1"
        run = train(command, succeeds=length == 40, prepare=partial(os.chdir, folder))
    assert "--allow-change datasets" in run.output
