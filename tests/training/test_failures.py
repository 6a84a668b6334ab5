"""Runs that go wrong. Faults are put in at the operating system, or into real tensors."""

import multiprocessing
import os
import resource
import signal
from functools import partial

import pytest
import torch

from tests.runs import SMALL, train
from tests.training.test_resume import assert_identical
from yunmo_megatron.checkpoints.files import latest_checkpoint

COMMAND = f"--recipe tiny-dense --num-layers 1 {SMALL} --patch muonclip --train-iters 4 --save-interval 1"


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    train(f"{COMMAND} --save {folder}", 2)
    return folder


def in_step_3(fault):
    """On the last rank, `fault(output)` follows the MLP's forward pass."""
    from megatron.core.transformer.mlp import MLP
    from megatron.training.global_vars import get_train_state

    def hook(module, args, output):
        if isinstance(module, MLP) and get_train_state().iteration == 2 and os.environ["RANK"] == "1":
            fault(output[0])

    torch.nn.modules.module.register_module_forward_hook(hook)


def fill_the_disk(_):
    """Writes past 20 kB then fail, as they do on a full disk."""
    resource.setrlimit(resource.RLIMIT_FSIZE, (20_000, 20_000))


def poison_the_loss(output):
    output.data[0] = torch.nan


def poison_a_gradient(output):
    if output.requires_grad:
        output.register_hook(lambda gradient: gradient * torch.inf)


def exhaust_memory(_):
    torch.empty(1 << 60, dtype=torch.uint8)


def divide_by_zero(_):
    return 1 / 0


def send(number, _):
    """To the rank and its data loader's workers, as torchrun and a terminal do; once."""
    if not os.environ.get("SENT"):
        os.environ["SENT"] = "1"
        for process in (*multiprocessing.active_children(), multiprocessing.current_process()):
            os.kill(process.pid, number)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (fill_the_disk, "Saving step 3 failed"),
        (poison_the_loss, "not finite at step 3"),
        (poison_a_gradient, "not finite at step 3"),
        (exhaust_memory, "rank 1 ran out of memory"),
        (divide_by_zero, "ZeroDivisionError"),
    ],
)
def test_a_fault_on_one_rank_ends_all_shows_its_cause_once_and_loses_nothing(tmp_path, unbroken, fault, message):
    run = train(f"{COMMAND} --save {tmp_path}", 2, succeeds=False, prepare=partial(in_step_3, fault))
    assert 0 not in run.statuses and run.output.count(message) == run.output.count("error: ") == 1
    assert latest_checkpoint(tmp_path).name == "iter_0000002"
    assert ("--micro-batch-size" in run.output) == (fault is exhaust_memory)
    if fault in (fill_the_disk, poison_a_gradient):
        assert len(train(f"{COMMAND} --save {tmp_path}", 2).losses) == 2
        assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_to_one_rank_saves_and_exits(tmp_path, unbroken, number):
    command = f"{COMMAND} --save-interval 100 --save {tmp_path} --num-workers 1"
    assert len(train(command, 2, prepare=partial(in_step_3, partial(send, number))).losses) == 3
    assert len(train(command, 2).losses) == 1
    assert_identical(tmp_path, unbroken)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--recipe hybrid-1b", "add --patch cpu"),
        ("--recipe tiny --context-parallel-size 2", "needs --patch ulysses"),
        ("--recipe tiny --data-path nowhere", "`yunmo prepare"),
        ("--recipe tiny-dense --window-size 8,2 --patch attention-init", "--no-patch attention-init"),
        (
            "--recipe tiny-dense --train-iters 1 --save-retain-interval 7 --save-interval 2 --save {}",
            "Megatron refuses these settings",
        ),
    ],
)
def test_a_users_mistake_exits_with_2_and_no_traceback(tmp_path, flags, message):
    run = train(flags.format(tmp_path), succeeds=False)
    assert run.statuses == [2] and message in run.output and "Traceback" not in run.output
