"""An export serves as it is: what came in goes out, in the spellings that each reader knows."""

import json

import pytest
import tokenizers
import torch
import transformers

from tests.hub.models import MODELS, convert, loaded, saved_model
from tests.runs import PP, TP, tensors, train
from yunmo_megatron import ConfigError
from yunmo_megatron.data.tokenizers import load_tokenizer

WORDS = "<unk> <s> </s> <turn> river stone wind over under green slow the a of bridge lamp".split()  # noqa: SIM905
TEMPLATE = "{% for m in messages %}{{ m.content }} <turn> {% endfor %}"
ONE_STEP = "--seq-length 16 --train-iters 1 --num-workers 0"


def save_tokenizer(folder, words=WORDS, template=None):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: i for i, word in enumerate(words)}, "<unk>"))
    backend.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "extra_special_tokens": ["<turn>"]}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=template, **special)
    tokenizer.save_pretrained(folder)
    return folder


def prepare(tmp_path, tokenizer):
    (tmp_path / "text.txt").write_text("\n".join(" ".join(WORDS[4 + i % 9 :]) for i in range(200)))
    assert (
        convert("prepare", tmp_path / "text.txt", "--by-line", "--output", tmp_path / "text", "--tokenizer", tokenizer)
        == 0
    )
    return f"--recipe {tmp_path}/start/recipe.yaml --data-path {tmp_path}/text {ONE_STEP}"


def import_a_chat_model(tmp_path, **changes):
    fields = {"vocab_size": 16, "bos_token_id": 1, "eos_token_id": [2, 3], "sliding_window": None}
    model = saved_model("mistral", tmp_path / "in", **fields | changes)
    save_tokenizer(tmp_path / "in", template=TEMPLATE)
    generation = transformers.GenerationConfig(bos_token_id=1, eos_token_id=[2, 3], do_sample=True, temperature=0.6)
    generation.save_pretrained(tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "start") == 0
    return model


def served(folder):
    model, template = loaded(folder), transformers.AutoTokenizer.from_pretrained(folder).chat_template
    generation = model.generation_config
    return model.config.model_type, model.config.eos_token_id, generation.eos_token_id, generation.temperature, template


def test_stop_tokens_template_and_family_survive_two_runs_on_data_without_them(tmp_path):
    import_a_chat_model(tmp_path)
    flags = prepare(tmp_path, save_tokenizer(tmp_path / "bare"))
    train(f"{flags} --save {tmp_path}/first")
    train(f"{flags} --load {tmp_path}/first --finetune --save {tmp_path}/second")
    assert convert("export-hf", tmp_path / "second", "--output", tmp_path / "out") == 0
    assert served(tmp_path / "out") == served(tmp_path / "in") == ("mistral", [2, 3], [2, 3], 0.6, TEMPLATE)


def test_sampling_defaults_that_only_the_config_holds_go_out_as_a_generation_config(tmp_path):
    saved_model("mistral", tmp_path / "in", eos_token_id=[2, 3])
    (tmp_path / "in/generation_config.json").unlink()
    path = tmp_path / "in/config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"do_sample": True, "temperature": 0.6}))
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours") == 0
    assert convert("export-hf", tmp_path / "ours", "--output", tmp_path / "out") == 0
    for folder in ("in", "out"):
        generation = loaded(tmp_path / folder).generation_config
        assert (generation.do_sample, generation.temperature, generation.eos_token_id) == (True, 0.6, [2, 3]), folder


def test_a_model_whose_tokenizer_needs_its_own_code_keeps_its_template_and_stop_tokens(tmp_path):
    saved_model("kimi-k2", tmp_path / "in", eos_token_id=7)
    settings = {"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}, "chat_template": TEMPLATE}
    (tmp_path / "in/tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "in/tiktoken.model").write_text("")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours") == 0
    assert convert("export-hf", tmp_path / "ours", "--output", tmp_path / "out") == 0
    assert (tmp_path / "out/chat_template.jinja").read_text() == TEMPLATE
    assert loaded(tmp_path / "out").generation_config.eos_token_id == 7


def test_a_tokenizer_with_a_setting_of_the_wrong_type_is_named(tmp_path):
    path = save_tokenizer(tmp_path) / "tokenizer_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"model_max_length": "4096"}))
    with pytest.raises(ConfigError, match="Cannot load the tokenizer"):
        load_tokenizer(str(tmp_path))


def test_an_id_that_means_another_token_now_is_no_stop_token(tmp_path, capsys):
    import_a_chat_model(tmp_path)
    other = save_tokenizer(tmp_path / "other", ["<unk>", "<s>", *WORDS[4:], "<turn>", "</s>"], "{{ messages }}")
    train(f"{prepare(tmp_path, other)} --tokenizer-model {other} --allow-change tokenizer --save {tmp_path}/run")
    assert convert("export-hf", tmp_path / "run", "--output", tmp_path / "out") == 0
    assert "The ids [2, 3] mean other tokens" in capsys.readouterr().out
    assert served(tmp_path / "out") == ("mistral", [15], [15], 0.6, "{{ messages }}")


@pytest.mark.parametrize(
    ("tied", "layout"),
    [(True, f"{PP} 2"), (False, f"{TP} 2 --make-vocab-size-divisible-by 1 --bf16 --use-distributed-optimizer")],
)
def test_added_tokens_get_rows_near_the_mean_that_are_the_same_at_any_layout(tmp_path, tied, layout):
    model = import_a_chat_model(tmp_path, tie_word_embeddings=tied)
    wider = save_tokenizer(tmp_path / "wider", [*WORDS, *(f"<new{i}>" for i in range(8))])
    flags = f"{prepare(tmp_path, wider)} --tokenizer-model {wider} --vocab-size 24 --allow-change vocab-size,tokenizer"
    run = train(f"{flags} --lr 1e-12 --save {tmp_path}/one")
    assert "from 16 to 24 tokens" in run.output
    assert "has grown" not in train(f"{flags} --lr 1e-12 --save {tmp_path}/one --train-iters 2").output
    train(f"{flags} --lr 1e-12 --save {tmp_path}/two {layout}", 2)
    one, two = (tensors(tmp_path / name, vocabulary=24) for name in ("one", "two"))
    for key, old in (("embedding.word_embeddings", model.model.embed_tokens), ("output_layer", model.lm_head))[
        : 2 - tied
    ]:
        table = one[f"{key}.weight"]
        assert torch.allclose(table[:16], old.weight) and torch.allclose(two[f"{key}.weight"].float(), table, atol=4e-3)
        assert 0.05 < (table[16:] - old.weight.mean(0)).std() / old.weight.std() < 0.15
        assert torch.pdist(table[16:]).min() > 0.01
    assert convert("export-hf", tmp_path / "one", "--output", tmp_path / "out") == 0
    assert served(tmp_path / "out") == served(tmp_path / "in")


def test_a_larger_tokenizer_on_data_from_megatrons_own_tool_is_refused_with_advice_that_works(tmp_path):
    import_a_chat_model(tmp_path)
    wider = save_tokenizer(tmp_path / "wider", [*WORDS, "<new>"])
    flags = f"{prepare(tmp_path, wider)} --tokenizer-model {wider} --allow-change tokenizer-model"
    (tmp_path / "text.yunmo.json").unlink()
    advice = "--vocab-size 17 --allow-change vocab-size"
    assert advice in train(flags, succeeds=False).output
    assert "from 16 to 17 tokens" in train(f"{flags} {advice}").output


@pytest.mark.parametrize(
    "model",
    [
        "--recipe tiny-dense --qk-layernorm --num-layers 1 --mtp-num-layers 1",
        "--recipe tiny --hybrid-layer-pattern K-+-/+- --mtp-num-layers 1",
    ],
)
def test_a_model_trained_with_multi_token_prediction_goes_out_without_that_head(tmp_path, capsys, model):
    train(f"{model} {ONE_STEP} --save {tmp_path}/run")
    assert convert("export-hf", tmp_path / "run", "--output", tmp_path / "out") == 0
    assert "multi-token prediction" in capsys.readouterr().out
    assert torch.equal(loaded(tmp_path / "out").lm_head.weight, tensors(tmp_path / "run")["output_layer.weight"])


@pytest.mark.parametrize("name", ["qwen2", "qwen3"])
def test_the_export_warns_where_transformers_would_take_another_tokenizer(tmp_path, capsys, name):
    saved_model(name, tmp_path / "in")
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours") == 0
    assert convert("export-hf", tmp_path / "ours", "--output", tmp_path / "out", "--tokenizer", "bytes") == 0
    is_right = transformers.AutoTokenizer.from_pretrained(tmp_path / "out")("ab").input_ids == [97, 98]
    assert ("Load it with PreTrainedTokenizerFast" in capsys.readouterr().out) != is_right
    assert transformers.PreTrainedTokenizerFast.from_pretrained(tmp_path / "out")("ab").input_ids == [97, 98]


@pytest.mark.parametrize("name", MODELS)
def test_the_older_spellings_alone_describe_the_same_model(tmp_path, name):
    """`scripts/read_in_transformers4.py` makes the check in that version itself."""
    model, out = saved_model(name, tmp_path / "in").eval(), tmp_path / "out"
    assert convert("import-hf", tmp_path / "in", "--output", tmp_path / "ours") == 0
    assert convert("export-hf", tmp_path / "ours", "--output", out, "--tokenizer", "bytes") == 0
    config = json.loads((out / "config.json").read_text())
    if config["model_type"] == "kimi_linear":  # vLLM finds the layers by these
        assert config["linear_attn_config"]["kda_layers"] and "first_k_dense_replace" in config
    newer = {"rope_parameters", "dtype", "layer_types", "mlp_layer_types", "num_mtp_layers"}
    if "linear_num_key_heads" in config:  # Qwen3-Next has had no other spelling
        newer.remove("layer_types")
    if config["model_type"] in ("qwen3_moe", "kimi_linear"):
        newer |= {"num_local_experts", "linear_head_dim", "linear_num_heads", "linear_conv_kernel_dim"}
    (out / "config.json").write_text(json.dumps({key: own for key, own in config.items() if key not in newer}))
    tokens = torch.arange(80)[None]
    assert torch.allclose(loaded(out)(tokens).logits, model(tokens).logits, atol=1e-4)
    assert json.loads((out / "tokenizer_config.json").read_text())["tokenizer_class"] == "PreTrainedTokenizerFast"
