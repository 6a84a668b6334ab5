"""A rank that stops is named, and the job ends. Compiling and saving are no stalls."""

import os
import signal
import socket
import sys
import time
from functools import partial
from types import SimpleNamespace

import pytest

from tests.ranks import in_a_process
from tests.runs import PP, TP, train
from yunmo_megatron.training.slow_ranks import slowest

D = "--recipe tiny-dense --num-layers 2 --seq-length 32 --micro-batch-size 1 --global-batch-size 6 --train-iters 3"


def in_step(step, rank, fault):
    import torch
    from megatron.training.global_vars import get_train_state

    def hook(module, args):
        if get_train_state().iteration + 1 == step and os.environ["RANK"] == str(rank):
            handle.remove()
            fault()

    handle = torch.nn.modules.module.register_module_forward_pre_hook(hook)


def freeze():
    os.kill(os.getpid(), signal.SIGSTOP)


def freeze_in_the_first_step():
    from yunmo_megatron.training import stalls

    stalls._SHARE_OF_TIMEOUT = 4 / 600  # --distributed-timeout-minutes takes no fraction
    in_step(1, 1, freeze)


def wait_for_a_dead_file_server():
    time.sleep(200)


def hang_at_the_metrics_file():
    """Rank 0 writes it just before a save, in which the other rank then waits."""
    sys.addaudithook(lambda event, args: event == "open" and args[1] == "a" and wait_for_a_dead_file_server())


@pytest.mark.parametrize(
    ("world", "flags", "prepare", "rank", "words"),
    [
        (3, "", freeze_in_the_first_step, 1, "does not answer, so its process is frozen"),
        (2, f"{TP} 2", partial(in_step, 2, 0, freeze), 0, "the store there does not answer"),
        (2, f"{TP} 2 --save {{}} --save-interval 2", partial(in_step, 2, 0, hang_at_the_metrics_file), 0, "in append"),
        (2, f"{PP} 2", partial(in_step, 2, 1, wait_for_a_dead_file_server), 1, "in wait_for_a_dead_file_server"),
    ],
    ids=["frozen", "the-stores-host", "before-a-save", "pipeline"],
)
def test_the_rank_that_stopped_is_named(tmp_path, world, flags, prepare, rank, words):
    run = train(f"{D} {flags.format(tmp_path)} --stall-seconds 4", world, succeeds=False, prepare=prepare)
    host = "127.0.0.1" if "store" in words else socket.gethostname()
    assert f"Rank {rank} on {host} has stopped" in run.output and words in run.output
    assert run.output.count("error: ") == 1 and len(run.losses) == (prepare is not freeze_in_the_first_step)


def compile_and_then_save_slowly():
    """The compiler is done before the roll call, and the step is not."""

    def slow(descriptor):
        os.fsync = real
        time.sleep(6.5)
        real(descriptor)

    real, os.fsync = os.fsync, slow
    exec(compile("def compile(): time.sleep(3)\ncompile()", "/triton/compiler.py", "exec"), {"time": time})
    time.sleep(3)


def test_compiling_and_saving_are_no_stalls_and_the_rank_is_named(tmp_path):
    command = f"{D} --stall-seconds 5 --save {tmp_path} --save-interval 2"
    run = train(command, 2, prepare=partial(in_step, 2, 1, compile_and_then_save_slowly))
    assert len(run.losses) == 3
    assert f"Rank 1 on {socket.gethostname()} is saving" in run.output


def seconds_until_a_roll_and_until_overdue(steps):
    from yunmo_megatron.training.stalls import StallWatch

    watch = StallWatch(None, None, print, print)
    watch.slow_work_at = 0
    watch.near_timeout, context = 450, SimpleNamespace(train_state=SimpleNamespace(iteration=0))
    found = []
    for seconds in steps:
        watch.progressed_at = time.monotonic() - seconds
        watch.on_train_step_end(context)
        found += [moment - watch.progressed_at for moment in (watch.deadline, watch.overdue_at)]
    return found


def test_a_long_step_does_not_put_the_roll_past_the_timeout_of_a_collective():
    found = in_a_process(seconds_until_a_roll_and_until_overdue, [300, 10, 200, 10])
    assert found == pytest.approx([450, 1500, 450, 450, 450, 1000, 450, 1000], rel=0.01)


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
