"""`yunmo verify` on jobs that are right: alone and on given ranks, with each of its options, and with mistakes."""

import json
import shlex
from pathlib import Path

import pytest

from scripts.verify_draws import verify_draw
from tests.runs import CP, PP, TP, yunmo
from tests.training.test_scripts import SCRIPT
from yunmo_megatron.cli import main

DENSE = "--recipe tiny-dense --num-layers 2 --seq-length 32 --micro-batch-size 1 --global-batch-size 2"


def verify(flags, world=1, status=0):
    statuses, output = yunmo(f"verify {flags} --json", world)
    assert statuses == [status] * world, output[-4000:]
    return json.JSONDecoder().raw_decode(output[output.index("{\n") :])[0]


@pytest.mark.parametrize("number", [1, 5, 6])
def test_a_drawn_set_up_raises_no_false_alarm(number):
    assert {check.kind for check in verify_draw(number).checks} >= {"output", "loss", "gradient", "update"}


def test_on_given_ranks_from_a_checkpoint_with_dropout_and_a_z_loss(start, tmp_path):
    flags = f"{DENSE} {TP} 2 --hidden-dropout 0.1 --set fused-loss.z_loss=0.05 --save {tmp_path}/run"
    report = verify(f"{flags} --load {start('--recipe tiny-dense --num-layers 2')}", 2)
    notes, never_fired = " ".join(report["notes"]), report["not_covered"]["never_fired"]
    assert report["equal"] and report["format"] == "yunmo-verify-v1" and not list(tmp_path.iterdir())
    assert "Dropout is switched off" in notes and "start from the weights in" in notes
    assert "compat.sum_shared_key_gradient" in never_fired and "fused-loss.chunked_cross_entropy" not in never_fired
    gradients = [check for check in report["checks"] if check["kind"] == "gradient"]
    assert len(gradients) == 2 * 15 and max(check["tolerance"] for check in gradients) < 1e-3


def test_against_other_maths_it_differs_where_they_begin():
    first = verify(f"{DENSE} --against '--rotary-base 500'", status=1)["first_difference"]
    assert (first["step"], first["kind"], first["layer"]) == (1, "output", "decoder.layers.0")


def test_a_script_of_the_users_own(short_documents, tmp_path):
    stock = "--vocab-size 257 --max-position-embeddings 32 --split 100,0,0 --eval-interval 9"
    data = f"--data-path {short_documents} --data-cache-path {tmp_path} --dataloader-inter-document-masking"
    assert verify(f"--script {SCRIPT} {DENSE} {stock} {data} --calculate-per-token-loss {CP} 2 --patch ulysses")[
        "equal"
    ]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{DENSE} --steps 1", "at least 2"),
        (f"{DENSE} --script absent.py", "does not exist"),
        (f"{DENSE} --load {Path(__file__).parent}", "holds no checkpoint"),
        (f"{DENSE} --against ''", "changes nothing"),
        (f"{DENSE} --against '--seq-length 64'", "the same batches"),
        (f"{DENSE} {PP} 2 --world-size 3", "there are 3"),
        ("--recipe kimi-linear-48b --patch cpu", "--shrink"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(flags, message, capsys):
    assert main(["verify", *shlex.split(flags)]) == 2
    assert message in capsys.readouterr().err
