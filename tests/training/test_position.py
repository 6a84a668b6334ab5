"""Skips, evaluations, batch schedules and restarts leave a run where one unbroken rank would be."""

import re
from dataclasses import replace

import pytest

from tests.runs import CP, PP, TP, cached_train, train

MODEL = "--recipe tiny-dense --num-layers 4"
BATCH = "--seq-length 32 --micro-batch-size 1 --num-workers 0"
SCHEDULE = "--lr 0.01 --lr-warmup-iters 2 --lr-decay-style linear --lr-decay-iters 10"
EVALUATE = "--eval-iters 1 --eval-interval 2 --split 90,10,0"


@pytest.fixture
def flags(start, short_documents):
    return f"{MODEL} {BATCH} {SCHEDULE} --data-path {short_documents} --load {start(MODEL)} --finetune --train-iters 6"


def validation(*runs):
    found = re.findall(r"Validation loss at step (\d+): (\S+)", "".join(run.output for run in runs))
    return [(int(step), pytest.approx(float(loss), abs=2e-4)) for step, loss in found]


def trained(run):
    """Without the records of skipped steps, which hold an evaluation alone."""
    return replace(run, records=[record for record in run.records if record["loss"] is not None])


def history(*runs):
    return [(record["step"], record["lr"], record["loss"]) for run in runs for record in run.records]


@pytest.mark.parametrize(
    "layout",
    [
        f"{TP} 2",
        f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1",
        f"{CP} 2 --patch ulysses",
        "--use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather --audit-interval 1",
    ],
    ids=["tp", "virtual-pipeline", "packed-cp", "overlap"],
)
def test_a_skip_moves_every_rank_and_stage_alike(flags, layout):
    flags += f" --global-batch-size 4 {EVALUATE} --dataloader-inter-document-masking --iterations-to-skip 1 2 5"
    run, expected = train(f"{flags} {layout}", 2), cached_train(flags)
    assert [record["step"] for record in run.records if "validation" in record] == [2, 4, 6]
    assert [record["step"] for record in trained(run).records] == [3, 4, 6]
    assert [record["tokens"] for record in run.records] == [0, 128, 256, 384]
    trained(run).assert_losses_match(trained(expected), 1e-5)
    assert validation(run) == validation(expected) and [step for step, _ in validation(run)] == [2, 4, 6, 6]


def test_a_skipped_step_is_the_one_that_is_left_out(flags):
    frozen = f"{flags} --lr 0 --train-iters 3"
    assert train(f"{frozen} --iterations-to-skip 2").losses == train(frozen).losses[::2]


def test_a_skipped_step_saves_and_a_restart_keeps_the_rate(flags, tmp_path):
    flags += f" {EVALUATE} --iterations-to-skip 2 6"
    parts = [train(f"{flags} --save {tmp_path} --save-interval 4 --exit-interval 2") for _ in range(3)]
    assert sorted(path.name[-1] for path in tmp_path.glob("iter_*")) == ["2", "4", "6"]
    whole = train(flags)
    assert history(*parts) == history(whole) and validation(*parts) == validation(whole)[:3]


def test_a_restart_after_a_load_without_the_optimizer_keeps_the_rate(flags, tmp_path):
    train(f"{flags} --save {tmp_path}/first --exit-interval 2")
    flags = f"{flags.replace('--finetune', '')} --load {tmp_path}/first --no-load-optim"
    parts = [train(f"{flags} --save {tmp_path}/second --exit-interval 2") for _ in range(2)]
    assert history(*parts) == history(train(flags))


def test_a_batch_schedule_runs_to_its_end_through_a_skip_and_a_restart(flags, tmp_path):
    flags += " --set megatron.global-batch-size=false --step-batch-size-schedule '0:2 128:4 384:8'"
    flags += " --iterations-to-skip 3"
    parts = [train(f"{flags} --save {tmp_path} --exit-interval 5 {layout}", 2) for layout in ("", f"{TP} 2")]
    whole = train(flags)
    assert [row[:2] for row in history(*parts)] == [row[:2] for row in history(whole)]
    assert parts[0].losses + parts[1].losses == pytest.approx(whole.losses, rel=1e-5) and len(whole.losses) == 5
