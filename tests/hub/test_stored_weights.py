"""Weights as they are published: in block FP8, with stacked experts, or with a head for multi-token prediction."""

import json
import re

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.compare import assert_close
from tests.hub.models import assert_identical, convert, edit_config, files, saved_model

ROWS, COLUMNS = 10, 12  # they divide few of the models' sizes
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": [ROWS, COLUMNS]}


def rewrite(folder, change):
    """Put all of a model's tensors in one file, as `change` gives them."""
    tensors = {name: own for path in folder.glob("*.safetensors") for name, own in load_file(path).items()}
    for path in folder.glob("model*"):
        path.unlink()
    save_file(change(tensors), folder / "model.safetensors")


def round_trip(tmp_path, *options):
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours", *options) == 0
    assert convert("export-hf", tmp_path / "ours", "--output", tmp_path / "out") == 0
    return json.loads((tmp_path / "out/config.json").read_text())


def quantize(folder):
    """Returns what each weight then stands for."""
    meant = {}

    def change(tensors):
        stored = {name: tensor.bfloat16() for name, tensor in tensors.items()}
        meant.update(stored)
        for name in (name for name in tensors if "_proj" in name):
            rows, columns = tensors[name].shape
            scales = torch.rand(-(-rows // ROWS), -(-columns // COLUMNS)) / 100 + 0.01
            each = scales[torch.arange(rows)[:, None] // ROWS, torch.arange(columns) // COLUMNS]
            stored |= {name: (tensors[name] / each).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            meant[name] = (stored[name].float() * each).bfloat16()
        return stored

    rewrite(folder, change)
    edit_config(folder, quantization_config=FP8)
    return meant


def test_kimi_k2_as_published_with_block_fp8_and_a_prediction_head(tmp_path, capsys):
    saved_model("kimi-k2", tmp_path / "in", num_hidden_layers=3)
    meant = quantize(tmp_path / "in")
    edit_config(tmp_path / "in", model_type="kimi_k2", num_hidden_layers=2, num_nextn_predict_layers=1)
    config, said = round_trip(tmp_path), capsys.readouterr()
    assert "multi-token prediction is left out" in said.out and "widened to torch.bfloat16" in said.out
    assert "Importing" in said.err and "Exporting" in said.err and "100%" in said.err
    assert "quantization_config" not in config and config["num_nextn_predict_layers"] == 0
    found = files(tmp_path / "out")
    assert found.keys() == {name for name in meant if ".layers.2." not in name}
    assert all(torch.equal(found[name], meant[name]) for name in found)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: edit_config(folder, quantization_config=None), "_scale_inv"),
        (lambda folder: edit_config(folder, quantization_config=FP8 | {"weight_block_size": [4, 4]}), "block_size"),
        (lambda folder: rewrite(folder, lambda own: {k: v for k, v in own.items() if "scale" not in k}), "quantized"),
    ],
)
def test_fp8_weights_without_fitting_scales_are_refused(tmp_path, capsys, damage, message):
    saved_model("qwen3-moe", tmp_path / "in")
    quantize(tmp_path / "in")
    damage(tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "out") == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("name", ["mixtral", "qwen3-moe", "deepseek"])
def test_experts_that_are_stored_in_one_tensor(tmp_path, name):
    saved_model(name, tmp_path / "plain").save_pretrained(tmp_path / "in", save_original_format=False)
    assert any(name.endswith("gate_up_proj") for name in files(tmp_path / "in"))
    round_trip(tmp_path)
    assert_identical(tmp_path / "plain", tmp_path / "out")


def test_the_advice_for_a_refused_field_works(tmp_path, capsys):
    saved_model("mixtral", tmp_path / "in", output_router_logits=True, router_jitter_noise=0.1)
    edit_config(tmp_path / "in", tie_word_embeddings=True, rope_theta=300)
    options = []
    for _ in range(4):
        assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours", *options) == 2
        options += "--set-config", capsys.readouterr().err.partition("--set-config ")[2].split()[0].rstrip(".,")
    config = round_trip(tmp_path, *options)
    assert (config["router_aux_loss_coef"], config["rope_parameters"]["rope_theta"]) == (0.02, 300)
    assert_identical(tmp_path / "in", tmp_path / "out")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("^", "module._orig_mod."),
        (r"(?<=layers\.0\.)", "_orig_mod."),
        (r"^model\.", ""),
        ("model.embed_tokens", "lm_head"),
    ],
)
def test_the_names_that_wrappers_the_base_model_and_tying_leave(tmp_path, old, new):
    saved_model("qwen3-moe-mixed", tmp_path / "plain").save_pretrained(tmp_path / "in")
    rewrite(tmp_path / "in", lambda tensors: {re.sub(old, new, name): own for name, own in tensors.items()})
    round_trip(tmp_path)
    assert_identical(tmp_path / "plain", tmp_path / "out")


def test_a_config_that_names_code_kernels_and_a_dtype_that_the_import_does_not_use(tmp_path, capsys):
    saved_model("qwen2", tmp_path / "in").half().save_pretrained(tmp_path / "in")
    code = {"AutoModelForCausalLM": "own.Model"}
    edit_config(tmp_path / "in", auto_map=code, attn_implementation="flash_attention_2", dtype="float8_e4m3fn")
    assert round_trip(tmp_path)["dtype"] == "float16"
    said = capsys.readouterr().out
    assert "own.Model, was not read" in said and "bf16, which rounds them" in said


def test_a_narrow_first_layer_does_not_round_the_others(tmp_path):
    saved_model("qwen2", tmp_path / "in")
    rewrite(tmp_path / "in", lambda tensors: {k: v.bfloat16() if "layers.0" in k else v for k, v in tensors.items()})
    round_trip(tmp_path)
    assert_close(files(tmp_path / "out"), files(tmp_path / "in"), 0)


@pytest.mark.parametrize(("name", "field"), [("kimi", "linear_conv_kernel_dim"), ("deepseek", "moe_intermediate_size")])
def test_shapes_are_checked_where_transformers_holds_a_tensor_under_another_name(tmp_path, capsys, name, field):
    saved_model(name, tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours", "--set-config", f"{field}=2") == 2
    assert "config.json calls for" in capsys.readouterr().err


def test_qwen3_5_as_published_with_block_fp8_in_the_whole_models_config(tmp_path):
    text = saved_model("qwen3.5", tmp_path / "in").config.to_dict()
    meant = quantize(tmp_path / "in")
    whole = {"model_type": "qwen3_5", "text_config": text, "quantization_config": FP8, "eos_token_id": 7}
    (tmp_path / "in/config.json").write_text(json.dumps(whole))
    assert round_trip(tmp_path)["eos_token_id"] == 7
    assert_close(files(tmp_path / "out"), meant, 0)
