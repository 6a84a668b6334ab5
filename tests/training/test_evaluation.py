"""Validation during a run, and `yunmo eval`, against transformers' loss on the same tokens."""

import json
import math
import os
import shutil
import signal
from itertools import islice, pairwise
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.hub.models import loaded, saved_model
from tests.runs import CP, EP, PP, TP, train, yunmo
from yunmo_megatron.cli import main
from yunmo_megatron.data.builtin import builtin_documents
from yunmo_megatron.data.prepare import write_dataset
from yunmo_megatron.data.tokenizers import ByteTokenizer
from yunmo_megatron.training.metrics import read_metrics
from yunmo_megatron.training.validation_sets import names_of

LENGTH, END = 32, 256
PACKED, VIRTUAL = "--dataloader-inter-document-masking", f"{PP} 2 --num-layers-per-virtual-pipeline-stage 1"
FIXTURES = Path(__file__).parent.parent / "fixtures"


def summed_loss(model, stream, length, packed=False):
    """The sum over every token but the first, with the stream cut into samples; packed, also at documents' ends."""
    ends = [index + 1 for index, token in enumerate(stream[:-1]) if packed and token == END]
    edges, stream = sorted({*range(0, len(stream) - 1, length), *ends, len(stream) - 1}), torch.tensor(stream)
    with torch.no_grad():
        pieces = [(model(stream[None, a:b]).logits[0], stream[a + 1 : b + 1]) for a, b in pairwise(edges)]
    return sum(float(F.cross_entropy(logits.double(), labels, reduction="sum")) for logits, labels in pieces)


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    """An imported model, and two sets that fill no whole number of samples; the second not even one batch."""
    folder, text = tmp_path_factory.mktemp("llama"), " ".join(islice(builtin_documents(), 3)).encode("ascii", "ignore")
    torch.manual_seed(0)
    model = saved_model("llama", folder / "source", num_hidden_layers=4).eval()
    assert main(["import-hf", str(folder / "source"), "--output", str(folder / "ours")]) == 0
    documents = {"wiki": [text[:90], text[90:95], text[95:210]], "code": [text[300:320], text[320:345]]}
    for name, pieces in documents.items():
        write_dataset([piece.decode() for piece in pieces], folder / name, ByteTokenizer())
    streams = {name: [token for piece in pieces for token in (*piece, END)] for name, pieces in documents.items()}

    def losses(packed=False):
        return {name: summed_loss(model, own, LENGTH, packed) / (len(own) - 1) for name, own in streams.items()}

    flags = f"--recipe {folder}/ours/recipe.yaml --seq-length {LENGTH} --num-workers 0 --global-batch-size 4"
    return SimpleNamespace(
        checkpoint=folder / "ours",
        sets=f"{folder}/wiki {folder}/code",
        tokens={name: len(stream) - 1 for name, stream in streams.items()},
        losses=losses,
        flags=f"{flags} --lr 0 --train-iters 2 --eval-interval 1",
        apart=f"--train-data-path {folder}/wiki --valid-data-path {folder}/wiki {folder}/code",
    )


def evaluate(arguments, world=1):
    statuses, output = yunmo(f"eval {arguments} --json", world)
    assert statuses == [0] * world, output[-4000:]
    return json.JSONDecoder().raw_decode(output[output.index('{\n "format"') :])[0]


def losses_of(summary):
    return {name: found["loss"] for name, found in summary["datasets"].items()}


def validations(*runs):
    return {record["step"]: record["validation"] for run in runs for record in run.records if "validation" in record}


@pytest.mark.parametrize(
    ("world", "layout"),
    [
        (2, "--eval-micro-batch-size 3 --eval-global-batch-size 6"),
        (2, VIRTUAL),
        (2, f"{CP} 2 --patch ulysses {PACKED} --eval-micro-batch-size 2"),
    ],
    ids=["dp", "virtual-pipeline", "packed-cp"],
)
def test_a_full_validation_counts_each_token_of_each_set_once(llama, world, layout):
    run = train(f"{llama.flags} {llama.apart} --multiple-validation-sets --full-validation {layout}", world)
    assert validations(run) == dict.fromkeys((1, 2), pytest.approx(llama.losses(PACKED in layout), abs=1e-5))


def test_a_full_validation_of_a_weighted_blend_is_one_set_and_needs_no_training(llama, tmp_path):
    wiki, code = llama.sets.split()
    flags = f"{llama.flags} --train-data-path {wiki} --valid-data-path 9 {wiki} 1 {code} --full-validation"
    run = train(f"{flags} --skip-train {PP} 2", 2, metrics=tmp_path / "metrics")
    mean = sum(loss * llama.tokens[name] for name, loss in llama.losses().items()) / sum(llama.tokens.values())
    assert validations(run) == {0: {"wiki+code": pytest.approx(mean, abs=1e-5)}} and run.losses == [None]
    assert main(["report", str(tmp_path / "metrics"), "--output", str(tmp_path / "run.png")]) == 0


def test_each_set_goes_by_name_to_the_terminal_the_file_tensorboard_and_the_report(llama, tmp_path, capsys):
    _, code = llama.sets.split()
    flags = f"{llama.flags} {llama.apart} --test-data-path {code} --multiple-validation-sets --full-validation"
    flags += f" --validation-set-names prose python --eval-iters 1 --tensorboard-dir {tmp_path}/board"
    run = train(f"{flags} --train-iters 5 --eval-interval 2 --start-eval-at-iter 3", metrics=tmp_path / "run.jsonl")
    expected = dict(zip(("prose", "python"), llama.losses().values(), strict=True))
    assert validations(run) == dict.fromkeys((4, 5), pytest.approx(expected, abs=1e-5))
    assert [list(record.get("test", ())) for record in run.records] == [[], [], [], [], ["code"]]
    assert "Test loss at step 5" in run.output and "s left" in run.output
    assert main(["report", str(tmp_path / "run.jsonl"), "--output", str(tmp_path / "run.png")]) == 0
    events, reported = EventAccumulator(str(tmp_path / "board")).Reload(), capsys.readouterr().out
    for name, loss in run.records[-1]["validation"].items():
        assert f"Validation loss at step 4: {loss:.4f} on {name}" in run.output
        assert f"validation loss on {name}: {loss:.4f} at step 5" in reported
        for tag in (f"yunmo/validation/{name}", f"lm loss validation-{name}"):
            assert {event.step: event.value for event in events.Scalars(tag)} == pytest.approx({4: loss, 5: loss})
    assert [event.value for event in events.Scalars("yunmo/tokens")] == [4 * LENGTH * step for step in range(1, 6)]
    assert main(["plan", *flags.split(), "--validation-set-names", "one"]) == 2
    assert "the run has 2" in capsys.readouterr().err


def test_an_interval_and_data_are_enough_to_evaluate(llama, capsys):
    for data, batches in ((llama.apart, 100), (f"--data-path {llama.sets}", 0)):
        assert main(["plan", "--json", *llama.flags.split(), *data.split()]) == 0
        planned = json.loads(capsys.readouterr().out)
        assert planned["megatron"]["eval-iters"] == batches
        assert any("Add --eval-iters" in note for note in planned["notes"]) == (not batches)


def test_sets_that_are_read_in_part_each_go_on_as_one_alone_would_through_a_restart(llama, tmp_path):
    wiki, _ = llama.sets.split()
    flags = f"{llama.flags} {llama.apart} --train-iters 3 --eval-iters 1 --eval-global-batch-size 2"
    several = f"{flags} --multiple-validation-sets --save {tmp_path}/run --exit-interval 2"
    train(several, metrics=tmp_path / "metrics")
    run, alone = train(f"{several} {TP} 2", 2, metrics=tmp_path / "metrics"), train(f"{flags} --valid-data-path {wiki}")
    assert [record["step"] for record in run.records] == [1, 2, 3]
    found, expected = ({step: sets["wiki"] for step, sets in validations(own).items()} for own in (run, alone))
    assert found == pytest.approx(expected, abs=1e-5) and len(set(found.values())) == 3
    assert all(list(sets) == ["wiki", "code"] for sets in validations(run).values())


def die_in_an_evaluation():
    def die(module, inputs):
        if not module.training:
            os.kill(os.getpid(), signal.SIGKILL)

    torch.nn.modules.module.register_module_forward_pre_hook(die)


@pytest.mark.parametrize(("interval", "left"), [(2, [1]), (9, [1, 2])], ids=["before-the-save", "after-it"])
def test_a_kill_during_an_evaluation_leaves_what_the_restart_completes(llama, tmp_path, interval, left):
    flags = f"{llama.flags} {llama.apart} --multiple-validation-sets --full-validation --eval-interval {interval}"
    flags, metrics = f"{flags} --save {tmp_path}/run --save-interval 1", tmp_path / "metrics"
    killed = train(flags, metrics=metrics, prepare=die_in_an_evaluation, succeeds=False)
    assert [record["step"] for record in killed.records] == left and not validations(killed)
    run = train(flags, metrics=metrics)
    assert len(run.losses) == 2 and all(run.losses) and validations(run) == {2: pytest.approx(llama.losses(), abs=1e-5)}


def test_the_held_out_share_of_each_dataset_of_a_blend(llama, tmp_path):
    """Each has too few documents for a tenth, and gives up its last."""
    flags = f"--data-path 3 {' 1 '.join(llama.sets.split())} --split 90,10,0"
    run = train(f"{llama.flags} {flags} --multiple-validation-sets --full-validation")
    summary = evaluate(f"{llama.checkpoint} {flags} --seq-length {LENGTH} --log-dir {tmp_path}")
    assert {name: found["tokens"] for name, found in summary["datasets"].items()} == {"wiki": 115, "code": 25}
    assert validations(run)[2] == pytest.approx(losses_of(summary), abs=1e-5)


def test_a_users_script_gets_the_same_validation(llama, tmp_path):
    recipe, flags = llama.flags.split()[1], llama.flags.split(maxsplit=2)[2]
    flags += f" {llama.apart} --multiple-validation-sets --full-validation --tokenizer-type NullTokenizer {TP} 2"
    script = Path(__file__).parent / "scripts/own_gpt.py"
    command = f"run --recipe {recipe} --metrics {tmp_path}/metrics {script} {flags} --data-cache-path {tmp_path}"
    statuses, output = yunmo(command, 2)
    assert statuses == [0, 0], output[-4000:]
    last = read_metrics(tmp_path / "metrics")[-1]
    assert last["validation"] == pytest.approx(llama.losses(), abs=1e-5) and last["tokens"] == 2 * 4 * LENGTH


def test_names_are_the_shortest_that_tell_the_sets_apart():
    paths = ["/data/en/valid", "/data/zh/valid", "/data/code", "/data/code", "valid"]
    assert names_of(paths) == ["en/valid", "zh/valid", "code", "code-2", "valid"]


def test_eval_gives_each_datasets_loss_and_leaves_the_checkpoint_alone(llama, tmp_path):
    def files():
        return {path: path.stat().st_mtime_ns for path in (llama.checkpoint, *llama.checkpoint.rglob("*"))}

    before, command = files(), f"{llama.checkpoint} --data-path {llama.sets} --seq-length {LENGTH}"
    summary = evaluate(f"{command} --log-dir {tmp_path} {PP} 2 --micro-batch-size 2", 4)
    assert summary["format"] == "yunmo-eval-v1" and losses_of(summary) == pytest.approx(llama.losses(), abs=1e-5)
    for name, found in summary["datasets"].items():
        assert found["tokens"] == llama.tokens[name] and found["perplexity"] == pytest.approx(math.exp(found["loss"]))
    assert files() == before and "Setting up optimizer" not in (tmp_path / "rank0.log").read_text()


def test_eval_of_a_hybrid_with_experts_at_another_layout_is_the_runs_validation(llama, tmp_path):
    flags = f"--recipe tiny-moe --patch muonclip --hybrid-layer-pattern 'KE|+E' {PP} 2 --seq-length {LENGTH} {PACKED}"
    flags += f" {llama.apart} --multiple-validation-sets --full-validation --eval-interval 1 --train-iters 2"
    expected = validations(train(f"{flags} --global-batch-size 2 --save {tmp_path} --save-interval 1", 2))
    summary = evaluate(f"{tmp_path}/iter_0000001 --data-path {llama.sets} --log-dir {tmp_path}/log {TP} 2 {EP} 1", 2)
    assert summary["step"] == 1 and losses_of(summary) == pytest.approx(expected[1], abs=1e-5)
    assert expected[1] != pytest.approx(expected[2], abs=1e-4)


def test_eval_of_one_step_in_the_older_format_is_the_validation_of_a_run_that_only_evaluates(tmp_path):
    write_dataset(["a few words " * 9], tmp_path / "text", ByteTokenizer())
    model = "--recipe tiny-dense --num-layers 1 --seq-length 32 --ckpt-format torch --train-iters 1"
    train(f"{model} --save {tmp_path}/run")
    alone = train(f"{model} --load {tmp_path}/run --skip-train --valid-data-path {tmp_path}/text --full-validation")
    loss = losses_of(evaluate(f"{tmp_path}/run/iter_0000001 --data-path {tmp_path}/text"))["text"]
    assert f"{loss:.4f} on text" in alone.output


def test_eval_opens_a_released_checkpoint_and_one_without_a_manifest(llama, tmp_path):
    released = FIXTURES / "manifest-v1"
    statuses, table = yunmo(f"eval {released}/checkpoint --data-path {llama.sets} --log-dir {tmp_path}")
    assert statuses == [0], table[-3000:]
    shutil.copytree(released / "checkpoint", tmp_path / "bare", ignore=shutil.ignore_patterns("yunmo_manifest.json"))
    bare = f"{tmp_path}/bare --data-path {llama.sets} --log-dir {tmp_path}"
    assert "--recipe" in yunmo(f"eval {bare}")[1]
    losses = losses_of(evaluate(f"{bare} --recipe {released}/recipe.yaml"))
    assert len(losses) == 2 and all(f"{loss:.6f}" in table and loss < math.log(257) for loss in losses.values())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("{checkpoint}", "--data-path PREFIX"),
        ("{checkpoint}/nothing --data-path {sets}", "holds no checkpoint"),
        ("{checkpoint} --data-path {sets} --save elsewhere", "Drop --save"),
        ("{checkpoint} --data-path {sets} --eval-iters 0", "would read nothing"),
        ("{checkpoint} --data-path {sets} --recipe tiny", "Drop --recipe"),
        ("{checkpoint} --data-path {sets} --rotary-base 77", "--allow-change rotary-base"),
    ],
)
def test_eval_refuses(llama, arguments, message):
    statuses, output = yunmo(f"eval {arguments.format(**vars(llama))}")
    assert statuses == [2] and message in output


def test_eval_of_smollm2_gives_transformers_loss(tmp_path):
    from pydoc_data.topics import topics

    name = "HuggingFaceTB/SmolLM2-135M"
    (tmp_path / "text.txt").write_text(topics["execmodel"][:500])
    assert main(["import-hf", name, "--output", str(tmp_path / "ours")]) == 0
    assert main(["prepare", str(tmp_path / "text.txt"), "--output", str(tmp_path / "text"), "--tokenizer", name]) == 0

    stream = np.fromfile(tmp_path / "text.bin", np.uint16).tolist()
    expected = summed_loss(loaded(name), stream, 72) / (len(stream) - 1)
    for world, layout in ((1, ""), (6, f"{TP} 3 {CP} 2")):
        command = f"{tmp_path}/ours --data-path {tmp_path}/text --seq-length 72 --log-dir {tmp_path}/log {layout}"
        loss = losses_of(evaluate(command, world))["text"]
        print(f"{world} ranks: {loss:.7f}, and transformers {expected:.7f}")
        assert loss == pytest.approx(expected, abs=1e-4)
