"""`--on-bad-step`: whatever it passes over, the run ends as one that was told to skip those batches."""

import json
import math
import os
import random
import socket
from functools import partial

import pytest
import torch

from tests.runs import EP, PP, TP, train, yunmo
from tests.training.test_resume import MUON, assert_identical
from yunmo_megatron.checkpoints.decisions import DECISIONS, BadStep, read_decisions, write_decisions
from yunmo_megatron.checkpoints.files import complete_checkpoints, latest_checkpoint, step_of
from yunmo_megatron.cli import main
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.training.spikes import SpikeDetector

BATCH = "--seq-length 32 --micro-batch-size 1 --global-batch-size 4 --hidden-dropout 0.1"
D = f"--recipe tiny-dense --num-layers 2 {BATCH}"


def scale_the_mlp(factors, rank=0, *, gradient=False):
    """In the steps of `factors`, that rank's MLPs give so many times their output, or their gradient."""
    from megatron.core.transformer.mlp import MLP
    from megatron.core.transformer.moe.moe_layer import MoELayer
    from megatron.training.global_vars import get_train_state

    def hook(module, args, output):
        if type(module) in (MLP, MoELayer) and module.training and os.environ["RANK"] == str(rank):
            factor = factors.get(get_train_state().iteration + 1)
            if factor and gradient:
                output[0].register_hook(lambda own: own * factor)
            elif factor:
                return output[0] * factor, *output[1:]

    torch.nn.modules.module.register_module_forward_hook(hook)


def not_finite(*steps, rank=0, gradient=False):
    return partial(scale_the_mlp, dict.fromkeys(steps, math.nan), rank, gradient=gradient)


def history(run):
    keys = "step", "loss", "grad_norm", "lr", "tokens", "validation", "aux_losses", "expert_load", "max_logit"
    return [[own.get(key) for key in keys] for own in run.records if own["loss"] is not None or "validation" in own]


def bad_steps(run):
    return {own["step"]: own["bad_step"]["action"] for own in run.records if "bad_step" in own}


@pytest.mark.parametrize(
    ("action", "model"),
    [
        ("skip", f"{D} {TP} 2 --sequence-parallel"),
        ("skip", f"--recipe tiny-moe --hybrid-layer-pattern KE+E {BATCH} {EP} 2 {MUON} --bf16"),
        ("rollback", f"{D} --num-layers 4 {PP} 2 --num-layers-per-virtual-pipeline-stage 1 {MUON}"),
        ("rollback", f"{D} --bf16 --use-distributed-optimizer --overlap-grad-reduce --overlap-param-gather"),
    ],
    ids=["tp", "experts", "virtual-pipeline", "overlap"],
)
def test_a_run_with_bad_steps_ends_as_one_that_skips_their_batches(tmp_path, short_documents, action, model):
    command = f"{model} --train-iters 8 --data-path {short_documents} --split 90,10,0 --eval-iters 1 --eval-interval 2"
    expected = train(f"{command} --save {tmp_path}/expected --iterations-to-skip 1 6", 2)
    command += f" --save {tmp_path}/run --save-interval 3 --on-bad-step {action}"
    run = train(command, 2, prepare=not_finite(1, 6, rank=1))
    assert bad_steps(run) == {1: "skip", 6: action} and history(run) == history(expected)
    assert_identical(tmp_path / "run", tmp_path / "expected")


def test_a_restart_repeats_a_rollback_and_report_shows_it(tmp_path):
    command, metrics = f"{D} --train-iters 8", tmp_path / "metrics"
    expected = train(f"{command} --save {tmp_path}/expected --iterations-to-skip 3 4 5", 2)
    command += f" --save {tmp_path}/run --save-interval 2 --keep-checkpoints 1 --async-save"
    command += " --on-bad-step rollback --rollback-steps 2"
    first = train(f"{command} --exit-interval 6", 2, prepare=not_finite(5, rank=1), metrics=metrics)
    assert f"at step 5: the loss of rank 1, on {socket.gethostname()}. The run goes back to step 2" in first.output
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("2")
    again = train(command, 2, metrics=metrics)  # the fault has gone, and the decision stands
    assert history(again) == history(expected) and bad_steps(again) == {5: "rollback"}
    assert_identical(tmp_path / "run", tmp_path / "expected")
    statuses, output = yunmo(f"report {metrics} --output {tmp_path}/plot.png")
    assert statuses == [0] and "step 5: not finite; back to step 2, and skipped, with the steps from 3" in output


def ruin_a_weight_once(step):
    from megatron.core.transformer.mlp import MLP
    from megatron.training.global_vars import get_train_state

    def hook(module, args, output):
        if isinstance(module, MLP) and get_train_state().iteration + 1 == step and not os.environ.get("RUINED"):
            os.environ["RUINED"], module.linear_fc2.weight.data[0, 0] = "1", math.inf

    torch.nn.modules.module.register_module_forward_hook(hook)


def test_a_rollback_mends_a_ruined_weight_and_stays_in_its_own_history(tmp_path):
    command = f"{D} --train-iters 6 --save-interval 2"
    train(f"{command} --save {tmp_path}/expected --iterations-to-skip 4")
    train(f"{command} --save {tmp_path}/run --on-bad-step rollback", prepare=partial(ruin_a_weight_once, 4))
    assert_identical(tmp_path / "run", tmp_path / "expected")

    command += f" --save {tmp_path}/run --on-bad-step rollback --ckpt-step 2 --save-interval 5 --exit-interval 5"
    branch = train(command, prepare=not_finite(5))  # the checkpoints of steps 4 and 6 are of another history
    assert branch.records[-1]["bad_step"]["checkpoint"] == 2
    assert [step_of(path) for path in complete_checkpoints(tmp_path / "run")] == [2, 4, 5, 6]


def test_a_rollback_to_a_damaged_checkpoint_removes_no_later_one(tmp_path):
    command = f"{D} --train-iters 6 --save-interval 2 --save {tmp_path} --on-bad-step rollback --rollback-steps 2"
    train(f"{command} --exit-interval 4")
    (file := tmp_path / "iter_0000002/__0_0.distcp").write_bytes(file.read_bytes()[::-1])
    assert "iter_0000002 is corrupt" in train(command, prepare=not_finite(5), succeeds=False).output
    assert step_of(latest_checkpoint(tmp_path)) == 4 and len(complete_checkpoints(tmp_path)) == 2


def test_a_spike_is_reported_or_stops_the_run_also_just_after_a_restart(tmp_path):
    command, spike = f"{D} --train-iters 12 --save {tmp_path}", partial(scale_the_mlp, {11: 1e3}, gradient=True)
    assert bad_steps(train(f"{command} --on-bad-step stop --exit-interval 10")) == {}
    stopped = train(f"{command} --on-bad-step stop", prepare=spike, succeeds=False)
    assert bad_steps(stopped) == {11: "stop"} and "--iterations-to-skip 11 " in stopped.output
    restarted = train(f"{command} --on-bad-step stop", succeeds=False)  # as a launcher would; the fault has gone
    assert not restarted.records and "already stopped at step 11" in restarted.output
    reported = train(command, prepare=spike)
    assert bad_steps(reported) == {11: "report"} and "gradient norm spikes" in reported.output and all(reported.losses)


def test_the_run_stops_at_too_many_in_a_row_and_counts_across_a_restart(tmp_path):
    command = f"{D} --train-iters 8 --save {tmp_path} --on-bad-step skip --max-bad-steps 3"
    fault = not_finite(2, 4, 5, 6, gradient=True)
    assert bad_steps(train(f"{command} --exit-interval 5", prepare=fault)) == {2: "skip", 4: "skip", 5: "skip"}
    run = train(command, prepare=fault, succeeds=False)
    assert bad_steps(run) == {6: "stop"} and "3 bad steps in a row" in run.output


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--on-bad-step rollback", "needs --save"),
        ("--keep-checkpoints 2", "needs --save"),
        ("--on-bad-step rollback --save {} --no-save-optim", "cannot go back under --no-save-optim"),
        ("--on-bad-step rollback --save {} --save-interval 1 --save-retain-interval 2", "Add --keep-checkpoints 1"),
        ("--on-bad-step skip --rollback-steps 2", "needs --on-bad-step rollback"),
        ("--spike-sigmas nan", "must be above 0"),
    ],
)
def test_options_that_cannot_work_are_refused_by_plan_too(tmp_path, capsys, flags, message):
    assert main(f"plan {D} {flags.format(tmp_path)}".split()) == 2 and message in capsys.readouterr().err
    run = train(f"{D} {flags.format(tmp_path)}", succeeds=False)
    assert run.statuses == [2] and message in run.output


@pytest.mark.parametrize("seed", range(5))
def test_noise_on_a_falling_curve_is_no_spike_and_a_jump_is(seed):
    rng, detector = random.Random(seed), SpikeDetector(6)
    for step in range(300):
        loss, norm = 2 + 9 * math.exp(-step / 30) + rng.gauss(0, 0.1), rng.lognormvariate(0, 0.2)
        assert detector.judge(loss, norm) is None and detector.judge(loss, math.inf) == "non_finite"
        if step >= 10:
            assert detector.judge(2 * loss, norm) == "loss_spike" and detector.judge(loss, 20) == "grad_norm_spike"
        detector.history.append((loss, norm))


def test_stored_decisions_are_read_as_an_editor_saves_them_or_refused(tmp_path):
    write_decisions(tmp_path, decisions := [BadStep(step=7, first_step=5, cause="loss_spike", action="rollback")])
    text = (path := tmp_path / DECISIONS).read_text()
    for encoding in ("utf-8-sig", "utf-16"):
        path.write_text(text, encoding, newline="\r\n")
        assert read_decisions(tmp_path) == decisions
    for damaged in ("", text[:-9], text.replace("7", '"7"'), text.replace("-v1", "-v2"), json.dumps([1])):
        path.write_text(damaged)
        with pytest.raises(ConfigError, match=DECISIONS):
            read_decisions(tmp_path)
