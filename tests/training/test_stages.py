"""Recipes that continue one another, against the same steps made with Megatron's own flags."""

import pytest
import torch

from tests.runs import TP, tensors, train
from yunmo_megatron.cli import main
from yunmo_megatron.cli.reporting import draw, join_stages
from yunmo_megatron.config.recipe import last_value, load_recipe
from yunmo_megatron.training.metrics import read_metrics

RECIPES = {
    "pretrain": """
extends: tiny-dense
megatron:
  num-layers: 1
  seq-length: 32
  global-batch-size: 4
  data-path: [{first}]
  train-iters: 3
  lr-warmup-iters: 2
  lr-decay-style: constant
  save: "{{recipe_dir}}/pretrain"
""",
    "long": """
continues: pretrain.yaml
megatron:
  seq-length: 64
  rotary-base: 500000
  global-batch-size: 2
  train-iters: 2
  save: "{{recipe_dir}}/long"
""",
    "decay": """
continues: long.yaml
megatron:
  data-path: [1, {first}, 3, {second}]
  lr: 4e-3
  lr-decay-style: linear
  train-iters: 4
  save: "{{recipe_dir}}/decay"
""",
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory, short_documents, uneven_documents):
    """With the recipes, and with the first stage trained."""
    folder = tmp_path_factory.mktemp("stages")
    for name, text in RECIPES.items():
        (folder / f"{name}.yaml").write_text(text.format(first=short_documents, second=uneven_documents))
    train(f"--recipe {folder}/pretrain.yaml --save-interval 1", metrics=folder / "pretrain.jsonl")
    return folder


def test_three_stages_are_one_run_and_one_curve(folder, short_documents, uneven_documents, capsys):
    long = train(f"--recipe {folder}/long.yaml", metrics=folder / "long.jsonl")
    assert "rotary-base, from 10000 to 500000" in long.output and "seq-length, from 32 to 64" in long.output
    command = f"--recipe {folder}/decay.yaml"
    assert "Stopped at step 7 of 9" in train(f"{command} --exit-interval 7", metrics=folder / "decay.jsonl").output
    decay = train(f"{command} {TP} 2", 2, metrics=folder / "decay.jsonl")

    # By hand: keep the optimizer, rewind the steps, the schedule and the data, and take another seed.
    common = "--recipe tiny-dense --num-layers 1 --seq-length 64 --rotary-base 500000 --global-batch-size 2"
    common += " --lr-warmup-iters 0 --override-ckpt-iteration 0 --allow-change all"
    second = f"--data-path {short_documents} --train-iters 2 --lr-decay-style constant --seed 1235"
    third = f"--data-path 1 {short_documents} 3 {uneven_documents} --train-iters 4 --seed 1236"
    third += " --lr 4e-3 --lr-decay-style linear --lr-decay-iters 4"
    assert long.losses == train(f"{common} {second} --load {folder}/pretrain --save {folder}/by-hand").losses
    decay.assert_losses_match(train(f"{common} {third} --load {folder}/by-hand"), 1e-5)
    moments = [tensors(folder / name, "optimizer.state.exp_avg_sq.") for name in ("long", "by-hand")]
    assert all(torch.equal(moments[0][key], value) for key, value in moments[1].items())

    files = {name: folder / f"{name}.jsonl" for name in ("decay", "pretrain", "long")}
    runs = join_stages({name: read_metrics(path) for name, path in files.items()})
    (records,) = runs.values()
    assert [record["tokens"] for record in records] == [128 * step for step in range(1, 10)]
    assert [record["lr"] for record in records] == pytest.approx([0, 3e-3, 6e-3, 6e-3, 6e-3, 4e-3, 3e-3, 2e-3, 1e-3])
    curve, *marks = draw(runs).axes[0].lines
    assert list(curve.get_xdata()) == list(range(1, 10)) and [mark.get_xdata()[0] for mark in marks] == [3.5, 5.5]
    assert main(["report", *map(str, files.values()), "--output", str(folder / "stages.png")]) == 0
    assert "pretrain + long + decay: 9 steps" in capsys.readouterr().out


def test_a_stage_on_the_same_data_goes_on_in_it_and_can_share_the_metrics_file(folder, tmp_path):
    (tmp_path / "on.yaml").write_text(f"continues: {folder}/pretrain.yaml\nmegatron: {{train-iters: 2}}")
    (metrics := tmp_path / "metrics").write_bytes((folder / "pretrain.jsonl").read_bytes())
    for _ in range(2):
        run = train(f"--recipe {tmp_path}/on.yaml --save {tmp_path}/on --exit-interval 4", metrics=metrics)
    unbroken = train(f"--recipe {folder}/pretrain.yaml --train-iters 5 --set megatron.save=false")
    assert run.losses == unbroken.losses
    assert train(f"--recipe {folder}/pretrain.yaml", metrics=metrics).losses == unbroken.losses


def test_a_blend_file_that_was_edited_starts_anew(folder, tmp_path, short_documents, uneven_documents):
    (tmp_path / "blend").write_text(f"1 {short_documents} 1 {uneven_documents}")
    train(f"--recipe {folder}/pretrain.yaml --data-args-path {tmp_path}/blend --save {tmp_path}/first")
    (tmp_path / "blend").write_text(f"1 {short_documents} 3 {uneven_documents}")
    (tmp_path / "on.yaml").write_text(f"continues: {folder}/pretrain.yaml\nmegatron: {{train-iters: 1}}")
    run = train(f"--recipe {tmp_path}/on.yaml --data-args-path {tmp_path}/blend --load {tmp_path}/first")
    assert "Its data starts anew" in run.output


def test_a_stage_changes_only_what_it_states_and_follows_one_that_has_ended(folder, tmp_path):
    pretrain, long = f"--recipe {folder}/pretrain.yaml --save {tmp_path}/first", f"--recipe {folder}/long.yaml"
    train(f"{pretrain} --patch muonclip --adam-eps 1e-6 --exit-interval 2")
    long += f" --load {tmp_path}/first --save {tmp_path}/second --patch muonclip --lr 1e-3"
    assert "--ckpt-step 2" in train(long, succeeds=False).output
    refusal = train(f"{long} --ckpt-step 2 --hidden-size 32", succeeds=False).output
    assert "adamw_eps: was" in refusal and "hidden-size: was" in refusal and "rotary-base" not in refusal
    records = train(f"{long} --ckpt-step 2 --adam-eps 1e-6").records
    assert [(record["step"], record["lr"]) for record in records] == [(3, 1e-3), (4, 1e-3)]
    assert "another --save" in train(f"{long} --save {folder}/pretrain", succeeds=False).output


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("continues: tiny\nmegatron: {train-iters: 1}", "--load"),
        ("continues: first.yaml\nmegatron: {train-iters: 1, save: first}", "its own `save`"),
        ("continues: first.yaml", "has no length"),
        ("continues: first.yaml\nmegatron: {train-iters: 1}", "`global-batch-size`"),
        ("continues: first.yaml\nextends: tiny", "line 2: a recipe extends another or continues it"),
    ],
)
def test_plan_refuses_a_stage_that_leaves_something_out(tmp_path, capsys, text, message):
    ramp = "{save: first, global-batch-size: false, step-batch-size-schedule: '0:2 64:4'}"
    (tmp_path / "first.yaml").write_text(f"extends: tiny\nmegatron: {ramp}")
    (tmp_path / "second.yaml").write_text(text)
    assert main(["plan", "--recipe", str(tmp_path / "second.yaml")]) == 2
    assert message in capsys.readouterr().err


def test_a_recipes_folder_is_put_into_lists_too(tmp_path):
    (tmp_path / "mine.yaml").write_text("megatron: {data-path: [1, '{recipe_dir}/text']}")
    assert last_value(load_recipe(str(tmp_path / "mine.yaml")), "data-path") == [1, f"{tmp_path}/text"]
