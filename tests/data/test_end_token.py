"""Each document ends in one end token, and data in which it ends in two is still accepted."""

from pathlib import Path

import numpy as np
import pytest

from yunmo_megatron.data import builtin
from yunmo_megatron.data.indexed import dataset_writer
from yunmo_megatron.data.tokenizers import load_tokenizer


def word_tokenizer(folder, template):
    from tokenizers import Tokenizer, models, pre_tokenizers, processors
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({"<unk>": 0, "<s>": 1, "</s>": 2, "a": 3, "\n": 4}, "<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(" ", "removed")
    backend.post_processor = processors.TemplateProcessing(template, special_tokens=[("<s>", 1), ("</s>", 2)])
    PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>").save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("has_backend", [True, False])
@pytest.mark.parametrize(
    ("template", "start"),
    [("$A", []), ("<s> $A", [1]), ("<s> $A </s>", [1]), ("$A </s> </s>", []), ("</s> $A", [2])],
)
def test_a_document_ends_once(tmp_path, template, start, has_backend):
    tokenizer = load_tokenizer(word_tokenizer(tmp_path, template))
    if not has_backend:
        tokenizer.backend = None
    tokens, lengths = tokenizer.encode(["a", "a</s>", "</s>\n", "a </s>\n", "a</s>\n</s></s>", "a</s>a", "a \n"])
    expected = [[*start, *ids, 2] for ids in ([3], [3], [3], [3], [3, 2, 3], [3, 4])]
    assert [part.tolist() for part in np.split(tokens, lengths.cumsum()[:-1])] == expected


def test_end_tokens_alone_are_no_text(prepare, tmp_path, capsys):
    assert prepare("a.txt", "</s>\n", "--tokenizer", word_tokenizer(tmp_path / "words", "$A")) == 2
    assert "holds no text" in capsys.readouterr().err


def test_the_fingerprint_is_the_released_one(tmp_path):
    record = load_tokenizer(word_tokenizer(tmp_path, "<s> $A </s>")).record()
    assert record["fingerprint"] == "c8482f6a46d195ba9287a5c75f3fba38"


def test_a_cached_corpus_with_doubled_ends_is_kept_and_named(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(builtin, "builtin_documents", lambda: ["a"])
    name = word_tokenizer(tmp_path, "<s> $A </s>")
    prefix = builtin.builtin_corpus(name)
    assert prefix.name.endswith("-v1") and "two end tokens" not in caplog.text
    with dataset_writer(prefix, 5) as writer:
        writer.add(np.array([1, 3, 2, 2]), np.array([4]))
        writer.finish({"tokenizer": load_tokenizer(name).record()})
    assert builtin.builtin_corpus(name) == prefix and f"delete {prefix}.idx" in caplog.text
    assert np.fromfile(f"{prefix}.bin", np.uint16).tolist() == [1, 3, 2, 2]
    Path(f"{prefix}.idx").unlink()
    assert np.fromfile(f"{builtin.builtin_corpus(name)}.bin", np.uint16).tolist() == [1, 3, 2]
