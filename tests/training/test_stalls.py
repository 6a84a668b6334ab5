"""A rank that stops is named, and the job ends. Slow saves are no stalls."""

import os
import signal
import socket
import time
from functools import partial

import pytest

from tests.runs import PP, TP, train
from yunmo_megatron.training.slow_ranks import slowest

D = "--recipe tiny-dense --num-layers 2 --seq-length 32 --micro-batch-size 1 --global-batch-size 6 --train-iters 3"


def in_step_2(rank, fault):
    import torch
    from megatron.training.global_vars import get_train_state

    def hook(module, args):
        if get_train_state().iteration == 1 and os.environ["RANK"] == str(rank):
            fault()

    torch.nn.modules.module.register_module_forward_pre_hook(hook)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def wait_for_a_dead_file_server():
    time.sleep(200)


@pytest.mark.parametrize(
    ("world", "layout", "rank", "fault", "words"),
    [
        (3, "", 1, freeze, "does not answer, so its process is frozen"),
        (2, f"{TP} 2", 0, freeze, "the store there does not answer"),
        (2, f"{TP} 2", 1, wait_for_a_dead_file_server, "in wait_for_a_dead_file_server"),
        (2, f"{PP} 2", 0, wait_for_a_dead_file_server, "in wait_for_a_dead_file_server"),
    ],
    ids=["frozen", "the-stores-host", "stuck", "pipeline"],
)
def test_the_rank_that_stopped_is_named(world, layout, rank, fault, words):
    run = train(f"{D} {layout} --stall-seconds 4", world, succeeds=False, prepare=partial(in_step_2, rank, fault))
    host = "127.0.0.1" if "store" in words else socket.gethostname()
    assert f"since step 1. Rank {rank} on {host} has stopped" in run.output and words in run.output
    assert run.output.count("error: ") == 1 and len(run.losses) == 1


def save_slowly():
    def slow(descriptor):
        os.fsync = real
        time.sleep(12)
        real(descriptor)

    if os.fsync.__name__ == "fsync":
        real, os.fsync = os.fsync, slow


def test_a_slow_save_is_no_stall(tmp_path):
    run = train(
        f"{D} --stall-seconds 8 --save {tmp_path} --save-interval 2", 2, prepare=partial(in_step_2, 1, save_slowly)
    )
    assert len(run.losses) == 3


def lag_on_rank_1():
    import torch
    from megatron.core.transformer.mlp import MLP

    def hook(module, args):
        if isinstance(module, MLP) and os.environ["RANK"] == "1":
            time.sleep(0.4)

    torch.nn.modules.module.register_module_forward_pre_hook(hook)


def test_a_steadily_slow_rank_is_named_and_not_the_one_that_waits_for_it():
    run = train(f"{D} {TP} 2 --num-layers 1 --global-batch-size 1 --train-iters 15", 2, prepare=lag_on_rank_1)
    assert f"Rank 1 on {socket.gethostname()} is steadily slow" in run.output
    assert [record["slow_rank"]["rank"] for record in run.records if "slow_rank" in record] == [1]


def test_a_rank_is_compared_with_its_own_pipeline_stage_alone():
    stages = [(0, 1.0, 4.0), (0, 1.1, 4.0), (1, 3.0, 4.0), (1, 3.1, 4.0), (2, 3.9, 4.0)]
    assert slowest(stages) is None and slowest([*stages, (0, 2.0, 4.0)]) == (5, 2.0, 1.05)
