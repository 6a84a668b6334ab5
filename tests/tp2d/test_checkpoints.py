"""Checkpoints move between a grid, one dimension and one rank; and a user's own script runs on a grid."""

import json

import pytest
from safetensors.torch import load_file
from torch.distributed.checkpoint import FileSystemReader

from tests.runs import TP, tensors, train, yunmo
from tests.tp2d.runs import MUON, PACKED, grid
from tests.training.test_resume_layouts import SHARDED, SHORT, assert_goes_on_alike, resume, save_each_step
from tests.training.test_scripts import DENSE as SCRIPTED
from tests.training.test_scripts import run  # noqa: F401
from yunmo_megatron.checkpoints.files import latest_checkpoint

HYBRID = f"--recipe tiny --hybrid-layer-pattern K-+ {SHORT}"
DENSE = f"--recipe tiny-dense --num-layers 1 {SHORT}"
GRID, FLAT, ALONE = (4, grid(2, 2)), (4, f"{TP} 4 --sequence-parallel"), (1, "")


def _stored_keys(folder):
    entries = FileSystemReader(latest_checkpoint(folder)).read_metadata().state_dict_metadata
    return {key: getattr(entry, "size", None) for key, entry in entries.items() if "decoder." in key}


@pytest.mark.parametrize(
    ("command", "source", "target"),
    [(f"{HYBRID} {MUON}", ALONE, FLAT), (f"{DENSE} {SHARDED}", FLAT, ALONE)],
    ids=["muonclip", "sharded-adam"],
)
def test_a_run_resumes_between_a_grid_one_dimension_and_one_rank(tmp_path, command, source, target):
    saved = {layout: tmp_path / str(index) for index, layout in enumerate((GRID, source))}
    unbroken = {layout: save_each_step(command, folder, layout) for layout, folder in saved.items()}
    assert _stored_keys(saved[GRID]) == _stored_keys(saved[source])
    for first, second in ((GRID, target), (source, GRID)):
        assert_goes_on_alike(resume(command, saved[first], second), unbroken[first])


def test_what_a_grid_saved_is_evaluated_and_exported_as_it_is(tmp_path, short_documents):
    train(f"{DENSE} {grid(1, 2)} --save {tmp_path / 'run'}", 2)
    assert yunmo(f"export-hf {tmp_path / 'run'} --output {tmp_path / 'hf'}")[0] == [0]
    exported = load_file(next((tmp_path / "hf").glob("*.safetensors")))["model.layers.0.mlp.down_proj.weight"]
    assert exported.equal(tensors(tmp_path / "run")["decoder.layers.mlp.linear_fc2.weight"][0])

    def loss(world, layout):
        command = f"eval {tmp_path / 'run'} --data-path {short_documents} --eval-iters 2 --json --log-dir {tmp_path}"
        statuses, output = yunmo(f"{command} {layout}", world)
        assert statuses == [0] * world, output[-3000:]
        (result,) = json.JSONDecoder().raw_decode(output, output.index('{\n "format"'))[0]["datasets"].values()
        return result["loss"]

    assert loss(2, grid(1, 2)) == pytest.approx(loss(1, ""), rel=1e-6)


def test_a_script_that_packs_has_one_ranks_losses(run, start):  # noqa: F811
    arguments = f"--load {start(SCRIPTED)} --finetune --train-iters 2 {PACKED}"
    run(SCRIPTED, f"{grid(1, 2)} {arguments}", 2).assert_losses_match(run(SCRIPTED, arguments), 1e-6)


def test_flat_buffers_of_one_dimension_are_refused_on_a_grid(run, tmp_path):  # noqa: F811
    """They have the same size, so Megatron would give weights one another's state."""
    saving = f"{SHARDED} --save {tmp_path / 'run'} --save-interval 1"
    run(SCRIPTED, f"{saving} {TP} 2 --sequence-parallel --exit-interval 1", 2)
    refused = run(SCRIPTED, f"{saving} {grid(1, 2)} --exit-interval 2", 2, status=2)
    assert "tp-y was not set" in " ".join(refused.output.split())
