"""transformers is the independent judge of what the patched model computes."""

import inspect
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.compare import assert_close
from tests.hub.models import assert_identical, config_for, convert, edit_config, files, loaded, saved_model
from tests.hub.probe import record_first_batch
from tests.runs import CP, EP, PP, SMALL, TP, tensors, train
from tests.training.test_layouts import MLA
from yunmo_megatron.hub.checkpoint_files import locate
from yunmo_megatron.model.families import family_of, links_of
from yunmo_megatron.model.families.links import fusing
from yunmo_megatron.testing import assert_equivalent

ONE_BATCH = "--seq-length 160 --micro-batch-size 2 --train-iters 1 --clip-grad 1e9"


def first_batch(arguments, world, folder, model):
    """The run, our logits, and transformers' logits and loss on the same batch."""
    run = train(arguments, world, prepare=partial(record_first_batch, folder))
    tokens, labels, logits = torch.load(folder / "batch.pt")
    expected = model(tokens, use_cache=False).logits
    return run, logits[..., : expected.shape[-1]], expected, F.cross_entropy(expected.flatten(0, 1), labels.flatten())


@pytest.mark.parametrize(
    ("name", "world", "flags"),
    [
        ("llama", 2, f"{TP} 2"),
        ("llama3", 1, ""),
        ("qwen2", 2, f"{CP} 2 --patch ulysses"),
        ("qwen3", 2, f"{TP} 2 --sequence-parallel"),
        (
            "kimi",
            4,
            f"{TP} 2 --sequence-parallel {CP} 2 --patch ulysses,kda-serial --set engine.recurrent_segment_tokens=64",
        ),
        ("kimi-groups", 1, "--patch kda-serial --set engine.recurrent_segment_tokens=64"),
        ("llama-linear", 1, ""),
        ("qwen3-yarn", 2, f"{CP} 2 --patch ulysses"),
        ("qwen2-windows", 1, ""),
        ("mistral", 2, f"{TP} 2"),
        ("mixtral", 2, f"{TP} 2 --sequence-parallel {EP} 2 --expert-tensor-parallel-size 1"),
        ("qwen3-moe", 2, f"{CP} 2 {EP} 2 --patch ulysses"),
        ("qwen3-moe-mixed", 1, ""),
        ("deepseek", 4, f"{TP} 2 --sequence-parallel {CP} 2 {EP} 2 --patch ulysses"),
        ("kimi-k2", 1, ""),
        ("qwen3-next", 4, f"{TP} 2 --sequence-parallel {CP} 2 {EP} 2 --patch ulysses"),
        ("qwen3-next-mixed", 1, "--set engine.recurrent_segment_tokens=64"),
        ("qwen3.5", 2, f"{CP} 2 --patch ulysses --set ulysses.kda_mode=chunkwise"),
        ("qwen3.5-moe", 1, ""),
        ("deepseek-odd", 2, f"{TP} 2 --sequence-parallel"),
    ],
)
def test_logits_and_gradients_are_those_of_transformers_and_the_way_back_is_exact(
    tmp_path, monkeypatch, name, world, flags
):
    model, ours = saved_model(name, tmp_path / "in"), tmp_path / "ours"
    if hasattr(code := inspect.getmodule(model), "torch_recurrent_gated_delta_rule"):
        # Its chunked form gives `A_log` a gradient that is up to 4e-4 from fp64's. Its recurrent form is within 1e-6.
        monkeypatch.setattr(code, "torch_chunk_gated_delta_rule", code.torch_recurrent_gated_delta_rule)
    assert convert("import-hf", tmp_path / "in", "--output", ours) == 0
    arguments = f"--recipe {ours}/recipe.yaml {ONE_BATCH} --save {tmp_path}/step {flags}"
    run, logits, expected, loss = first_batch(arguments, world, tmp_path, model)
    assert_close(logits, expected, 1e-5)
    assert run.losses == pytest.approx([loss.item()], rel=1e-5)

    assert convert("export-hf", ours, "--output", tmp_path / "out", "--max-shard-gib", 5e-5) == 0
    assert_identical(tmp_path / "in", tmp_path / "out")
    assert torch.equal(
        loaded(tmp_path / "out")(torch.arange(40)[None]).logits, loaded(tmp_path / "in")(torch.arange(40)[None]).logits
    )

    loss.backward()
    for weight in model.parameters():  # transformers then gives the gradients the names that files have
        weight.data = torch.zeros_like(weight) if weight.grad is None else weight.grad
    model.save_pretrained(tmp_path / "gradients")
    theirs, moments = files(tmp_path / "gradients"), tensors(tmp_path / "step", "optimizer.state.exp_avg.", 300)
    links = [link for link in links_of(model.config) if "expert_bias" not in link.key]
    places = [locate(link, moments) for link in links]
    assert moments.keys() == {key for key, _ in places}
    actual = {
        name.replace("block_sparse_moe", "mlp"): part / 0.1
        for link, (key, index) in zip(links, places, strict=True)
        for name, part in link.split(moments[key][index]).items()
    }
    actual = dict(fusing(actual.items(), family_of(model.config.model_type).fused_tensors(model.config)))
    assert_close(actual, {name: theirs[name] for name in actual}, 1e-4)


@pytest.mark.parametrize("name", ["kimi", "mixtral", "qwen3-moe-mixed", "deepseek", "qwen3-next", "mistral", "qwen3.5"])
def test_an_imported_model_trains_with_muonclip_under_pipeline_and_expert_parallelism(tmp_path, name):
    saved_model(name, tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours") == 0
    layout = f"{PP} 2" if name in ("mistral", "qwen3.5") else f"{PP} 2 {EP} 2"
    assert_equivalent(f"--recipe {tmp_path}/ours/recipe.yaml {SMALL} --vocab-size 300 --patch muonclip {layout}")


@pytest.mark.parametrize(
    "model",
    [
        "--recipe tiny",
        "--recipe tiny-dense",
        "--recipe tiny-gdn --hybrid-layer-pattern G-*- --num-layers 4 --set model.gdn_plain_output_norm=false"
        " --use-rope-scaling --rotary-seq-len-interpolation-factor 2",  # a hybrid ignores the first
        "--recipe tiny-gdn --hybrid-layer-pattern G-*- --num-layers 4 --set megatron.apply-layernorm-1p=false",
        "--recipe tiny-moe --set megatron.moe-router-enable-expert-bias=false"
        " --set megatron.untie-embeddings-and-output-weights=false",
        "--recipe tiny-dense --num-layers 2 --num-experts 4 --moe-layer-freq [1,1]",
        f"{MLA} --qk-layernorm --norm-epsilon 1e-6 --rope-type yarn --rotary-scaling-factor 4 --mscale 0.5",
    ],
)
def test_a_trained_recipe_gives_the_same_loss_in_transformers(tmp_path, start, model):
    assert convert("export-hf", start(model), "--output", tmp_path / "out") == 0
    run, *_, loss = first_batch(
        f"{model} {ONE_BATCH} --global-batch-size 2 --load {start(model)} --finetune",
        1,
        tmp_path,
        loaded(tmp_path / "out"),
    )
    assert run.losses == pytest.approx([loss.item()], rel=1e-5)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    prompt = tokenizer("déf x", return_tensors="pt")
    assert prompt.input_ids.tolist() == [list("déf x".encode())] and tokenizer.decode(prompt.input_ids[0]) == "déf x"
    assert loaded(tmp_path / "out").generate(**prompt, min_new_tokens=4, max_new_tokens=4).shape == (1, 10)


@pytest.mark.parametrize("name", ["qwen3.5", "qwen3.5-moe"])
def test_the_text_model_comes_out_of_one_that_also_sees_images(tmp_path, capsys, name):
    text, vision = config_for(name), {"depth": 1, "hidden_size": 16, "intermediate_size": 8, "num_heads": 2}
    parts = {"text_config": text.to_dict(), "vision_config": vision, "tie_word_embeddings": text.tie_word_embeddings}
    config = transformers.AutoConfig.for_model(text.model_type.removesuffix("_text"), **parts)
    (model := transformers.AutoModelForImageTextToText.from_config(config).eval()).save_pretrained(tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours") == 0
    assert "encoder of images is left out" in capsys.readouterr().out
    assert convert("export-hf", tmp_path / "ours", "--output", tmp_path / "out") == 0
    exported, tokens = loaded(tmp_path / "out"), torch.arange(40)[None]
    assert exported.config.architectures == [type(exported).__name__]
    assert_close(exported(tokens).logits, model(tokens).logits, 1e-6)


def test_a_checkpoint_without_a_manifest_is_exported_with_a_recipe(tmp_path, start, capsys):
    stock = shutil.copytree(start("--recipe tiny"), tmp_path / "stock")
    next(stock.glob("*/yunmo_manifest.json")).unlink()
    assert convert("export-hf", stock, "--output", tmp_path / "a") == 2 and "--recipe" in capsys.readouterr().err
    assert convert("export-hf", stock, "--output", tmp_path / "a", "--recipe", "tiny", "--tokenizer", "bytes") == 0
    assert convert("export-hf", start("--recipe tiny"), "--output", tmp_path / "b") == 0
    assert_identical(tmp_path / "a", tmp_path / "b")


@pytest.mark.parametrize(
    ("model", "feature"),
    [
        ("--recipe tiny --set model.mla_rotary=true", "mla_rotary"),
        ("--recipe tiny --hybrid-layer-pattern K-*-", "K-*-"),
        ("--recipe tiny-dense --num-layers 1 --rotary-percent 0.5", "--rotary-percent"),
        ("--recipe tiny-dense --num-layers 1 --normalization LayerNorm", "LayerNorm"),
    ],
)
def test_what_the_target_cannot_express_is_refused_by_name(tmp_path, start, capsys, model, feature):
    assert convert("export-hf", start(model), "--output", tmp_path / "out") == 2
    assert feature in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_a_model_trained_with_an_unknown_patch_is_exported_only_on_request(tmp_path, start, capsys):
    path = next(shutil.copytree(start("--recipe tiny"), tmp_path / "run").glob("*/yunmo_manifest.json"))
    path.write_text(path.read_text().replace('"patches": {', '"patches": {"theirs": {},'))
    command = "export-hf", tmp_path / "run", "--output", tmp_path / "out"
    assert convert(*command) == 2 and "--ignore-patch theirs" in capsys.readouterr().err
    assert convert(*command, "--ignore-patch", "theirs") == 0
    assert len({file.stat().st_mode for file in (tmp_path / "out").iterdir()}) == 1


def add_a_tensor(folder):
    path = next(folder.glob("*.safetensors"))
    save_file(load_file(path) | {"model.adapter.weight": torch.ones(2)}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (partial(edit_config, model_type="gpt2"), "type 'gpt2'"),
        (partial(edit_config, hidden_act="gelu"), "gelu"),
        (
            partial(edit_config, rope_parameters={"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}),
            "rotary scaling",
        ),
        (partial(edit_config, quantization_config={"quant_method": "awq"}), "awq"),
        (lambda folder: (folder / "generation_config.json").write_text("{"), "generation_config.json"),
        (partial(edit_config, vocab_size=299), "embed_tokens"),
        (partial(edit_config, intermediate_size=64), "gate_proj.weight has the shape (48, 32)"),
        (partial(edit_config, num_key_value_heads=2), "k_proj.weight has the shape"),
        (partial(edit_config, rope_theta=1e6), "--set-config rope_theta=1000000.0"),
        (partial(edit_config, transformers_weights="other.safetensors"), "transformers_weights"),
        (lambda folder: (folder / "adapter_config.json").write_text("{}"), "merge_and_unload"),
        (partial(edit_config, tie_word_embeddings=True), "lm_head.weight"),
        (add_a_tensor, "model.adapter.weight"),
        (lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"cut"), "whole safetensors"),
        (lambda folder: (folder / "model.safetensors.index.json").write_text("{"), "index.json"),
        (lambda folder: (folder / "config.json").unlink(), "config.json"),
    ],
)
def test_a_model_that_cannot_be_imported_is_refused_and_leaves_nothing(tmp_path, capsys, damage, message):
    saved_model("qwen2", tmp_path / "in")
    damage(tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "out") == 2
    assert message in capsys.readouterr().err and [path.name for path in tmp_path.iterdir()] == ["in"]


def test_smollm2_comes_in_trains_on_and_goes_out(tmp_path):
    from huggingface_hub import snapshot_download

    name, ours = "HuggingFaceTB/SmolLM2-135M", tmp_path / "ours"
    assert (
        convert("import-hf", name, "--output", ours) == convert("export-hf", ours, "--output", tmp_path / "same") == 0
    )
    assert_identical(Path(snapshot_download(name, allow_patterns="*.safetensors")), tmp_path / "same")

    from pydoc_data.topics import topics

    (tmp_path / "text.txt").write_text(topics["execmodel"])
    assert convert("prepare", tmp_path / "text.txt", "--output", tmp_path / "data", "--tokenizer", name) == 0
    model, two_layers = loaded(name).requires_grad_(False), loaded(name).requires_grad_(False)
    del two_layers.model.layers[2:]  # a layout treats all layers alike, and all rows of the embedding
    two_layers.config.num_hidden_layers = 2
    two_layers.resize_token_embeddings(1000)
    two_layers.save_pretrained(tmp_path / "two-in")
    assert convert("import-hf", tmp_path / "two-in", "--output", tmp_path / "two") == 0
    common = "--set megatron.bf16=false --seq-length 66 --train-iters 1"
    muonclip = "--patch muonclip --set muonclip.newton_schulz_steps=1"
    for folder, judge, world, flags in (
        (tmp_path / "two", two_layers, 3, f"{TP} 3"),
        (tmp_path / "two", two_layers, 3, f"{CP} 3 --patch ulysses"),
        (ours, model, 1, f"{muonclip} --data-path {tmp_path}/data --save {tmp_path}/on --no-save-optim"),
    ):
        _, logits, expected, _ = first_batch(f"--recipe {folder}/recipe.yaml {common} {flags}", world, tmp_path, judge)
        assert (logits - expected).abs().max() < 1e-3

    assert convert("export-hf", tmp_path / "on", "--output", tmp_path / "out") == 0
    trained, tokenizer = loaded(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert not torch.equal(trained.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.up_proj.weight)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    assert "five, six" in tokenizer.decode(trained.generate(**prompt, max_new_tokens=4)[0])
