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


@pytest.fixture
def for_a_script(short_documents, tmp_path):
    stock = "--vocab-size 257 --max-position-embeddings 32 --split 100,0,0 --eval-interval 9 --calculate-per-token-loss"
    return f"{DENSE} {stock} --data-path {short_documents} --data-cache-path {tmp_path}"


def edited_script(folder, old, new):
    text, path = SCRIPT.read_text(), folder / "edited.py"
    assert old in text
    path.write_text(text.replace(old, new))
    return path


def test_a_script_of_the_users_own_runs_on_both_sides(for_a_script):
    report = verify(f"--script {SCRIPT} {for_a_script} --dataloader-inter-document-masking {CP} 2 --patch ulysses")
    assert report["not_covered"]["on_both_sides"] == ["compat", "cpu", "attention-init", str(SCRIPT)]
    assert report["equal"] and not report["not_covered"]["on_one_side"]


def test_a_scripts_fault_under_every_layout_shows_against_train(for_a_script, tmp_path):
    script = edited_script(tmp_path, "return losses,", "return losses * 1.005,")
    first = verify(f"--script {script} {for_a_script} --against --no-script", status=1)["first_difference"]
    assert (first["step"], first["kind"]) == (1, "loss") and first["error"] == pytest.approx(0.005, rel=0.01)


WRAPPED = """
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.transformer import MegatronModule

class Wrapped(MegatronModule):
    def __init__(self, **_):
        super().__init__(arguments.core_transformer_config_from_args(args))
        spec = gpt_layer_specs.get_gpt_layer_local_spec(normalization="RMSNorm")
        self.inner = GPTModel(self.config, spec, 512, 32, position_embedding_type="rope")
        self.forward, self.set_input_tensor = self.inner.forward, self.inner.set_input_tensor
        self.pg_collection = self.inner.pg_collection

pretrain(config, datasets, ModelType.encoder_or_decoder, forward_step, Wrapped)
"""


def test_of_a_model_without_a_decoder_the_gradients_are_compared(for_a_script, tmp_path):
    script = edited_script(tmp_path, SCRIPT.read_text().splitlines()[-1], WRAPPED)
    report = verify(f"--script {script} {for_a_script} {TP} 2")
    assert report["equal"] and "No layer's output is compared" in " ".join(report["notes"])
    assert {check["kind"] for check in report["checks"]} == {"weight", "loss", "gradient", "norm", "update"}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{DENSE} --steps 1", "at least 2"),
        (f"{DENSE} --script absent.py", "does not exist"),
        (f"{DENSE} --load {Path(__file__).parent}", "holds no checkpoint"),
        (f"{DENSE} --against ''", "changes nothing"),
        (f"{DENSE} --against '--script absent.py'", "does not exist"),
        (f"{DENSE} --against '--seq-length 64'", "the same batches"),
        (f"{DENSE} {PP} 2 --world-size 3", "there are 3"),
        ("--recipe kimi-linear-48b --patch cpu", "--shrink"),
    ],
)
def test_a_mistake_is_refused_before_anything_runs(flags, message, capsys):
    assert main(["verify", *shlex.split(flags)]) == 2
    assert message in capsys.readouterr().err
