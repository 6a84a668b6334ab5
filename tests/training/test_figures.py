"""A step's tokens, batch size, auxiliary losses and experts' load; and what a run says when it stops early."""

import os
import re
import signal
from functools import partial

import pytest
import torch

from tests.runs import EP, PP, TP, cached_train, train
from yunmo_megatron.data.prepare import write_dataset
from yunmo_megatron.data.tokenizers import ByteTokenizer
from yunmo_megatron.training.display import duration_in_words

DENSE = "--recipe tiny-dense --num-layers 1 --seq-length 32 --micro-batch-size 2"
MOE = "--recipe tiny-dense --num-layers 2 --num-experts 4 --moe-router-topk 2 --moe-ffn-hidden-size 16"
MOE += " --moe-router-load-balancing-type seq_aux_loss --moe-aux-loss-coeff 0.01 --moe-z-loss-coeff 0.001"
MOE += " --mtp-num-layers 1"
PLAIN = "--no-patch activation-checkpointing"


@pytest.fixture
def experts(start):
    return f"{MOE} --seq-length 32 --global-batch-size 8 --load {start(MOE)} --finetune --train-iters 2"


def keep_routes(path):
    """Appends each router's choice, as the next module receives it, to a file."""
    from megatron.core.transformer.moe.router import Router

    def keep(module, inputs, output):
        if isinstance(module, Router):
            with path.open("a") as file:
                print(id(module), *output[1].sum(0).tolist(), file=file)

    torch.nn.modules.module.register_module_forward_hook(keep)


def test_the_figures_are_megatrons_own_and_the_routers_choices(experts, tmp_path):
    run = train(f"{experts} {PLAIN} --train-iters 1", prepare=partial(keep_routes, tmp_path / "routes"))
    (record,), layers = run.records, {}
    logged = {
        name: re.search(rf"{name}: (\S+)", run.log)[1] for name in ("seq_load_balancing_loss", "z_loss", "mtp_1 loss")
    }
    assert record["aux_losses"] == pytest.approx({k.replace(" ", "_"): float(v) for k, v in logged.items()}, rel=1e-5)
    for router, *counts in (map(int, line.split()) for line in (tmp_path / "routes").read_text().splitlines()):
        layers[router] = layers.get(router, 0) + torch.tensor(counts)
    load = torch.stack(list(layers.values())) / (8 * 32 * 2 / 4)
    assert record["expert_load"] == {"max": load.max(), "min": load.min(), "idle": (load == 0).sum()}


@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (2, f"{EP} 2"),
        (2, f"{PP} 2 --set activation-checkpointing.keep_layers=1"),
        (2, f"{TP} 2 --sequence-parallel {PLAIN} --recompute-granularity full --recompute-method uniform"),
    ],
    ids=["ep", "pp", "tp-megatrons-recompute"],
)
def test_layouts_and_recompute_leave_the_figures_as_they_are(experts, world, layout):
    run = train(f"{experts} {layout} {'--recompute-num-layers 1' * ('full' in layout)}", world)
    for record, expected in zip(run.records, cached_train(f"{experts} {PLAIN}").records, strict=True):
        assert record["aux_losses"] == pytest.approx(expected["aux_losses"], rel=1e-4)
        assert record["expert_load"] == expected["expert_load"]


def test_tokens_and_the_last_step_under_a_batch_schedule_and_a_new_length(short_documents, tmp_path):
    flags = f"{DENSE} --data-path 1 {short_documents} --set megatron.global-batch-size=false --save {tmp_path}/run"
    flags += " --step-batch-size-schedule '0:2 128:4 256:8' --train-samples 20 --set megatron.lr-warmup-iters=false"
    first = train(f"{flags} --exit-interval 3", metrics=tmp_path / "metrics")
    assert "Stopped at step 3 of 5: --exit-interval is 3. The same command continues" in first.output
    longer = "--seq-length 64 --step-batch-size-schedule '0:2 256:4 512:8' --allow-change all --micro-batch-size 1"
    run = train(f"{flags} {longer}", 2, metrics=tmp_path / "metrics")
    assert [record["batch_size"] for record in run.records] == [2, 2, 4, 8, 8] and "step 5/5" in run.output
    assert [record["tokens"] for record in run.records] == [64, 128, 256, 768, 1280] and "Stopped" not in run.output


def test_a_run_whose_data_runs_out_saves_and_says_what_to_do(tmp_path):
    for name in "ab":
        write_dataset([name * 170], tmp_path / name, ByteTokenizer())
    flags = f"{DENSE} --global-batch-size 4 --train-iters 4 --save {tmp_path}/run"
    run = train(f"{flags} --data-path {tmp_path}/a {tmp_path}/b", 2, succeeds=False)
    assert "has 10 of the 16 samples" in run.output and "Saved step 2" in run.output and 1 in run.statuses
    assert "Stopped at step 2 of 4: the training data has run out" in run.output and "Traceback" not in run.output
    again = train(f"{flags} --data-path {tmp_path}/a {tmp_path}/b", succeeds=False)
    assert again.statuses == [2] and "--data-path 1 A 1 B" in again.output
    assert len(train(f"{flags} --data-path 1 {tmp_path}/a 1 {tmp_path}/b").records) == 2


def at_the_first_forward(action):
    def once(module, inputs):
        hook.remove()
        action()

    hook = torch.nn.modules.module.register_module_forward_pre_hook(once)


def terminate():
    os.kill(os.getpid(), signal.SIGTERM)


def let_two_minutes_pass():
    from megatron.training import training

    training._TRAIN_START_TIME -= 120


@pytest.mark.parametrize(
    ("action", "flags", "message"),
    [
        (terminate, "--save {}", "Stopped at step 1 of 9: it got a signal to stop. The same command continues"),
        (terminate, "", "Stopped by SIGTERM, without saving."),
        (
            let_two_minutes_pass,
            "--exit-duration-in-mins 2 --eval-interval 1 --eval-iters 2",
            "Stopped at step 1 of 9: the time of --exit-duration-in-mins 2 is up. Nothing was saved",
        ),
    ],
    ids=["signal", "signal-without-save", "time"],
)
def test_a_run_that_stops_early_says_why(tmp_path, action, flags, message):
    command = f"{DENSE} --train-iters 9 {flags.format(tmp_path)}"
    run = train(command, prepare=partial(at_the_first_forward, action), succeeds=bool(flags))
    assert message in run.output and len(run.records) == bool(flags)


def test_the_time_left_has_two_units():
    found = [duration_in_words(seconds) for seconds in (0.2, 59.5, 3 * 3600 + 7 * 60, 50 * 3600)]
    assert found == ["1s", "1m 00s", "3h 07m", "2d 02h"]
