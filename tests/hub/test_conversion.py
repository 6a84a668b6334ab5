"""transformers is the independent judge of what the patched model computes."""

import json
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file, save_file

from tests.compare import assert_close
from tests.hub.probe import record_first_batch
from tests.runs import CP, EP, PP, SMALL, TP, tensors, train
from yunmo_megatron.cli import main
from yunmo_megatron.model.families import links_of

SIZES = {
    "vocab_size": 300,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
SIZES |= {"initializer_range": 0.2, "pad_token_id": None, "bos_token_id": None, "eos_token_id": None}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
KIMI = {"num_key_value_heads": 4, "linear_num_heads": 4, "linear_head_dim": 8, "kv_lora_rank": 16, "v_head_dim": 8}
KIMI |= {"qk_nope_head_dim": 8, "qk_rope_head_dim": 4, "num_local_experts": 8, "moe_intermediate_size": 16}
KIMI |= {"num_hidden_layers": 3, "layer_types": ["linear_attention", "full_attention", "linear_attention"]}
MODELS = {
    "llama": (
        "llama",
        {"num_key_value_heads": 2, "tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True},
    ),
    "llama3": (
        "llama",
        {"max_position_embeddings": 9000, "rope_parameters": LLAMA3 | {"original_max_position_embeddings": 8192}},
    ),
    "qwen2": ("qwen2", {"num_key_value_heads": 1}),
    "qwen3": ("qwen3", {"num_key_value_heads": 2, "head_dim": 16}),
    "kimi": ("kimi_linear", KIMI | {"num_experts_per_tok": 3}),
    "kimi-groups": (
        "kimi_linear",
        KIMI | {"num_experts_per_tok": 2, "n_group": 2, "q_lora_rank": 12, "n_shared_experts": 0},
    ),
}
ONE_BATCH = "--seq-length 160 --micro-batch-size 2 --train-iters 1 --clip-grad 1e9"


def saved_model(name, folder, **changes):
    model_type, fields = MODELS[name]
    config = transformers.AutoConfig.for_model(model_type, **SIZES | fields | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    for tensor in model.state_dict().values():
        tensor += 0.1 * torch.randn_like(tensor)  # so that no norm is all ones, and no bias all zeros
    model.save_pretrained(folder, max_shard_size="60KB")
    return model


def files(folder):
    found = {name: tensor for path in folder.glob("*.safetensors") for name, tensor in load_file(path).items()}
    return {name.replace("block_sparse_moe", "mlp"): tensor for name, tensor in found.items()}


def assert_identical(first, second):
    first, second = files(first), files(second)
    assert first and first.keys() == second.keys()
    assert all(first[name].dtype == second[name].dtype and torch.equal(first[name], second[name]) for name in first)


def loaded(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(report.values())
    return model


def convert(*words):
    return main(list(map(str, words)))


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
    ],
)
def test_logits_and_gradients_are_those_of_transformers_and_the_way_back_is_exact(tmp_path, name, world, flags):
    model, ours = saved_model(name, tmp_path / "in"), tmp_path / "ours"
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
    assert moments.keys() == {link.key for link in links}
    actual = {
        name.replace("block_sparse_moe", "mlp"): part / 0.1
        for link in links
        for name, part in link.split(moments[link.key][link.index]).items()
    }
    assert_close(actual, {name: theirs[name] for name in actual}, 1e-4)


def test_an_imported_model_trains_with_pipeline_and_expert_parallelism(tmp_path):
    saved_model("kimi", tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours") == 0
    common = f"--recipe {tmp_path}/ours/recipe.yaml {SMALL} --train-iters 2 --patch muonclip"
    train(f"{common} {PP} 2 {EP} 2", 4).assert_losses_match(train(common), 1e-5)


@pytest.mark.parametrize(
    "model",
    ["--recipe tiny", "--recipe tiny-dense", "--recipe tiny-moe --set megatron.moe-router-enable-expert-bias=false"],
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


def edit_config(folder, **changes):
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | changes))


def add_a_tensor(folder):
    path = next(folder.glob("*.safetensors"))
    save_file(load_file(path) | {"model.adapter.weight": torch.ones(2)}, path)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (partial(edit_config, model_type="gpt2"), "type 'gpt2'"),
        (partial(edit_config, hidden_act="gelu"), "gelu"),
        (
            partial(edit_config, rope_parameters={"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}),
            "rotary scaling",
        ),
        (partial(edit_config, layer_types=["sliding_attention"] * 2, use_sliding_window=True), "sliding-window"),
        (partial(edit_config, vocab_size=299), "embedding"),
        (partial(edit_config, tie_word_embeddings=True), "lm_head.weight"),
        (add_a_tensor, "model.adapter.weight"),
        (lambda folder: next(folder.glob("*.safetensors")).write_bytes(b"cut"), "whole safetensors"),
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
    common = f"--recipe {ours}/recipe.yaml --set megatron.bf16=false --data-path {tmp_path}/data"
    common += " --seq-length 64 --train-iters 1"
    model = loaded(name).requires_grad_(False)
    for world, flags in (
        (3, f"{TP} 3"),
        (3, f"{CP} 3 --patch ulysses --seq-length 66"),
        (1, f"--patch muonclip --save {tmp_path}/on --no-save-optim"),
    ):
        _, logits, expected, _ = first_batch(f"{common} {flags}", world, tmp_path, model)
        assert (logits - expected).abs().max() < 1e-3

    assert convert("export-hf", tmp_path / "on", "--output", tmp_path / "out") == 0
    trained, tokenizer = loaded(tmp_path / "out"), transformers.AutoTokenizer.from_pretrained(tmp_path / "out")
    assert not torch.equal(trained.model.layers[0].mlp.up_proj.weight, model.model.layers[0].mlp.up_proj.weight)
    prompt = tokenizer("One, two, three, four,", return_tensors="pt")
    assert "five, six" in tokenizer.decode(trained.generate(**prompt, max_new_tokens=4)[0])
