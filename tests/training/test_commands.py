"""`run`, `report`, and what a run writes for those who watch it."""

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.runs import CP, SMALL, train, yunmo
from yunmo_megatron.cli import main
from yunmo_megatron.training.metrics import read_metrics

SCRIPT = """
import sys, torch
from megatron.core.enums import ModelType
from megatron.training import argument_utils, arguments, global_vars, pretrain
from yunmo_megatron.training.batches import ForwardStep, build_datasets

assert __name__ == "__main__" and sys.argv[-2:] == ["--wandb-exp-name", "two words"]
args = arguments.parse_and_validate_args()
config = argument_utils.pretrain_cfg_container_from_args(args, data_cfg=argument_utils.gpt_data_config_from_args(args))
global_vars.set_run_config(config)
pretrain(config, build_datasets, ModelType.encoder_or_decoder, ForwardStep(config, {}, torch.device("cpu")))
"""


def test_run_gives_a_users_script_the_patches_and_its_own_arguments(tmp_path, short_documents):
    (tmp_path / "mine.py").write_text(SCRIPT)
    flags = f"{SMALL} --train-iters 2 --data-path {short_documents} --data-cache-path {tmp_path} {CP} 2"
    flags += " --context-parallel-algo hybrid_cp_algo --ulysses-degree-in-cp 1"
    stock = "--tokenizer-type NullTokenizer --vocab-size 257 --max-position-embeddings 96 --split 100,0,0"
    stock += " --eval-iters 0 --eval-interval 9 --calculate-per-token-loss --wandb-exp-name 'two words'"
    ours = "--recipe tiny-dense --patch muonclip"
    statuses, output = yunmo(f"run {ours} --metrics {tmp_path}/metrics {tmp_path}/mine.py {flags} {stock}", 2)
    assert statuses == [0, 0], output[-3000:]
    assert "ulysses" in next(line for line in output.splitlines() if line.startswith("Fired:"))
    losses = [record["loss"] for record in read_metrics(tmp_path / "metrics")]
    assert losses == pytest.approx(train(f"{ours} {flags}", 2).losses, rel=1e-6)


def test_metrics_reach_tensorboard_once_each_and_report_plots_them(tmp_path, capsys):
    command = f"--recipe tiny-dense --num-layers 1 {SMALL} --patch muonclip --tensorboard-dir {tmp_path}/board"
    command += f" --save {tmp_path}/saved --save-interval 2 --train-iters 3"
    train(command, metrics=tmp_path / "first.jsonl")
    (tmp_path / "saved/latest_checkpointed_iteration.txt").write_text("2")
    run = train(command, metrics=tmp_path / "first.jsonl")
    assert len(run.output.splitlines()) < 40 and len(run.log.splitlines()) > 500
    events = EventAccumulator(str(tmp_path / "board")).Reload()
    for tag, key in (("lm loss", "loss"), ("yunmo/max_logit", "max_logit"), ("yunmo/clipped_heads", "clipped_heads")):
        assert [event.step for event in events.Scalars(tag)] == [1, 2, 3]
        assert [event.value for event in events.Scalars(tag)] == pytest.approx([own[key] for own in run.records])

    (tmp_path / "cut.jsonl").write_bytes((tmp_path / "first.jsonl").read_bytes()[:-20])
    files = [str(tmp_path / name) for name in ("first.jsonl", "cut.jsonl")]
    assert main(["report", *files, "--output", str(tmp_path / "runs.png")]) == 0
    assert "cut: 2 steps" in capsys.readouterr().out and (tmp_path / "runs.png").read_bytes().startswith(b"\x89PNG")
