"""Bad steps, asynchronous saves and the timing of ranks, on the GPU's fast path."""

import os
from functools import partial

import pytest
import torch

from tests.gpu.test_restart import DETERMINISTIC
from tests.gpu.test_training import BATCH, DENSE, HYBRID
from tests.ranks import on_ranks
from tests.runs import TP, train
from tests.training.test_bad_steps import bad_steps, history
from tests.training.test_resume import assert_identical
from tests.training.test_stalls import freeze, in_step, wait_for_a_dead_file_server
from yunmo_megatron.gathering import distinct_values

pytestmark = pytest.mark.gpu


def poison_steps_2_and_5():
    from megatron.core.models.common.embeddings.language_model_embedding import LanguageModelEmbedding
    from megatron.training.global_vars import get_train_state

    def hook(module, args, output):
        if isinstance(module, LanguageModelEmbedding) and get_train_state().iteration + 1 in (2, 5):
            return output * torch.nan

    torch.nn.modules.module.register_module_forward_hook(hook)


@pytest.mark.parametrize(
    "model", [f"{DENSE} --hidden-dropout 0.1", f"{HYBRID} --patch muonclip"], ids=["dense", "hybrid"]
)
def test_a_skip_and_a_rollback_to_an_asynchronous_save_change_no_bit(tmp_path, model):
    command, options = f"{model} {BATCH} --bf16 --deterministic-mode --train-iters 7", {"environment": DETERMINISTIC}
    expected = train(f"{command} --iterations-to-skip 2 5 --save {tmp_path}/expected", gpu=True, **options)
    command += f" --save {tmp_path}/run --save-interval 3 --async-save --on-bad-step rollback"
    run = train(command, gpu=True, prepare=poison_steps_2_and_5, **options)
    assert bad_steps(run) == {2: "skip", 5: "rollback"} and history(run) == history(expected)
    assert_identical(tmp_path / "run", tmp_path / "expected")


def time_a_late_rank():
    import time

    import torch.distributed as dist

    from yunmo_megatron.training.waiting import WaitClock

    clock, tensor = WaitClock("cuda"), torch.ones(8, device="cuda")
    dist.all_reduce(tensor)
    torch.cuda.synchronize()
    clock.start()
    for overlapped in (False, True):
        time.sleep(os.environ["RANK"] == "1")
        if work := dist.all_reduce(tensor, async_op=overlapped):
            work.wait()
    whole, waited = clock.stop()
    return waited / whole


def test_the_wait_in_a_collective_is_told_from_work():
    early, late = on_ranks(time_a_late_rank, 2, gpu=True)
    assert early > 0.75 and late < 0.25


@pytest.mark.parametrize(
    ("fault", "words"),
    [(wait_for_a_dead_file_server, "in wait_for_a_dead_file_server"), (freeze, "its process is frozen")],
    ids=["waiting", "frozen"],
)
def test_the_rank_that_stopped_is_named_on_nccl(fault, words):
    command = f"{DENSE} {BATCH} --bf16 {TP} 2 --train-iters 4 --stall-seconds 4"
    run = train(command, 2, succeeds=False, gpu=True, prepare=partial(in_step, 3, 1, fault), timeout=90)
    assert "Rank 1 on" in run.output and words in run.output and len(run.losses) == 2


def same_and_differing_values():
    return distinct_values("same"), distinct_values({"rank": os.environ["RANK"]})


def test_ranks_compare_values_on_nccl():
    assert on_ranks(same_and_differing_values, 2, gpu=True) == [(["same"], [{"rank": "0"}, {"rank": "1"}])] * 2
