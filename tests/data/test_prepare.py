"""`yunmo prepare`, read back through Megatron's own reader."""

import gzip
import json
import random
import tracemalloc
from pydoc_data.topics import topics

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import zstandard

from tests.ranks import in_a_process
from tests.runs import SMALL, train
from yunmo_megatron.cli import main
from yunmo_megatron.data.prepare import write_dataset
from yunmo_megatron.data.readers import Reader
from yunmo_megatron.data.tokenizers import ByteTokenizer

TEXTS = ["first\nof three", "zwei: größer 你好 \u2028 😀", 'a "third"']
LINES = "".join(json.dumps({"id": 1, "text": text}, ensure_ascii=False) + "\n" for text in TEXTS)
TOKENIZER = "HuggingFaceTB/SmolLM2-135M"


def read_with_megatron(prefix):
    from megatron.core.datasets.indexed_dataset import IndexedDataset

    dataset = IndexedDataset(str(prefix))
    assert dataset.document_indices.tolist() == list(range(len(dataset) + 1))
    return [dataset[index].tolist() for index in range(len(dataset))]


def texts_in(prefix):
    tokens = np.fromfile(f"{prefix}.bin", np.uint16)
    return [bytes(part[:-1].tolist()).decode() for part in np.split(tokens, np.flatnonzero(tokens == 256) + 1)[:-1]]


def parquet(texts):
    sink = pyarrow.BufferOutputStream()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), sink, row_group_size=2)
    return sink.getvalue().to_pybytes()


def zstd_with_the_largest_window(content):
    """As `zstd --long=31` writes from a pipe. Decompressors refuse it by default."""
    parameters = zstandard.ZstdCompressionParameters(window_log=31)
    compressor = zstandard.ZstdCompressor(compression_params=parameters).compressobj()
    return compressor.compress(content) + compressor.flush()


FORMS = {
    "plain.jsonl": LINES.encode(),
    "bom.jsonl": LINES.encode("utf-8-sig"),
    "windows.JSONL": LINES.replace("\n", "\r\n").encode("utf-16"),
    "gaps.jsonl": LINES.replace("\n", "\n\n \n").rstrip().encode(),
    "a.jsonl.gz": gzip.compress(LINES.encode()),
    "frames.jsonl.zst": zstandard.compress(LINES.encode()[:30]) + zstandard.compress(LINES.encode()[30:]),
    "long-window.jsonl.zst": zstd_with_the_largest_window(LINES.encode()),
    "a.parquet": parquet(TEXTS),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_same_documents(prepare, tmp_path, name):
    assert prepare(name, FORMS[name]) == 0 and texts_in(tmp_path / "out/data") == TEXTS


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf16_prose_needs_neither_a_byte_order_mark_nor_an_ascii_start(prepare, tmp_path, encoding):
    text = "“Hello,” she said."
    assert prepare("prose.txt", text.encode(encoding)) == 0 and texts_in(tmp_path / "out/data") == [text]


def test_a_folder_of_text_files_is_read_in_order_and_twice_alike(tmp_path):
    for name, text, encoding in zip(("a.txt", "b/c.md", "d"), TEXTS, ("utf-8-sig", "utf-16", "utf-8"), strict=True):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text, encoding, newline="\r\n")
    (tmp_path / ".hidden").write_text("left out")
    for _ in range(2):  # the second time, the output lies in the folder
        assert main(["prepare", str(tmp_path), "--output", str(tmp_path / "data")]) == 0
        assert in_a_process(read_with_megatron, tmp_path / "data") == [[*text.encode(), 256] for text in TEXTS]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b'{"text": "cut', "not valid JSON"),
        (b'{"txet": "a"}', "no key 'text'. Did you mean 'txet'"),
        (b'{"text": null}', "'text' is null"),
        (b'{"text": "caf\xe9"}', "it is neither UTF-8 nor UTF-16"),
        (b'{"text": "\\ud83d"}', "its text has half of a"),
        (b"[" * 100_000, "not valid JSON"),
        (b'{"text": "' + b"x" * (3 << 20) + b'"}', "the record is over the limit of 1 MiB"),
    ],
    ids=range(7),
)
def test_a_bad_record_is_named_and_loses_nothing_or_is_skipped_and_counted(prepare, tmp_path, capsys, line, message):
    assert prepare("old.txt", b"the earlier dataset") == 0
    files, content = sorted((tmp_path / "out").iterdir()), LINES.encode() + line + b"\n" + LINES.encode()
    assert prepare("bad.jsonl", content, "--max-record-mib", "1") == 2
    assert f"bad.jsonl, line 4: {message}" in capsys.readouterr().err
    assert sorted((tmp_path / "out").iterdir()) == files and texts_in(tmp_path / "out/data") == ["the earlier dataset"]
    assert prepare("bad.jsonl", content, "--max-record-mib", "1", "--skip-bad-records") == 0
    assert "1 skipped" in capsys.readouterr().out and texts_in(tmp_path / "out/data") == TEXTS * 2


@pytest.mark.parametrize("name", ["a.jsonl.gz", "frames.jsonl.zst", "a.parquet"])
def test_a_file_cut_short_is_never_taken_for_a_shorter_one(prepare, tmp_path, name):
    assert prepare(name, FORMS[name][:-5], "--skip-bad-records") == 2 and not list((tmp_path / "out").iterdir())


def test_any_texts_survive_any_encoding(tmp_path):
    rng, path = random.Random(0), tmp_path / "any.jsonl"
    for _ in range(100):
        texts = ["x" + "".join(rng.choices('a \n\r\t"\\é\x85\u2028😀', k=rng.randrange(40))) for _ in range(5)]
        lines = [json.dumps({"text": text}, ensure_ascii=rng.random() < 0.5) for text in texts]
        content = rng.choice(["\n", "\r\n", "\n\n"]).join(lines)
        path.write_bytes(content.encode(rng.choice(["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-32"])))
        assert list(Reader(max_record_mib=1, reject=pytest.fail).documents(path)) == texts


def test_memory_does_not_grow_with_the_input(tmp_path):
    def peak(documents):
        tracemalloc.start()
        write_dataset((f"{index:2000}" for index in range(documents)), tmp_path / "data", ByteTokenizer())
        largest = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return largest

    assert peak(60_000) < 1.5 * peak(6000)


def test_the_tokens_are_the_tokenizers_own_and_train_knows_it(prepare, tmp_path):
    from transformers import AutoTokenizer

    texts, tokenizer = [*TEXTS, topics["types"]], AutoTokenizer.from_pretrained(TOKENIZER)
    assert prepare("a.parquet", parquet(texts), "--tokenizer", TOKENIZER) == 0
    expected = [[*ids, tokenizer.eos_token_id] for ids in tokenizer(texts).input_ids]
    assert in_a_process(read_with_megatron, tmp_path / "out/data") == expected
    command = f"--recipe tiny-dense {SMALL} --num-layers 1 --train-iters 1 --data-path {tmp_path}/out/data"
    assert train(command).losses == pytest.approx([np.log(len(tokenizer))], abs=0.1)
    assert "--vocab-size 300 is too small" in train(f"{command} --vocab-size 300", succeeds=False).output
    assert "Prepare it again" in train(f"{command} --tokenizer-model bytes", succeeds=False).output


def write_with_megatron(prefix):
    import torch
    from megatron.core.datasets.indexed_dataset import IndexedDatasetBuilder

    builder = IndexedDatasetBuilder(f"{prefix}.bin")
    for length in range(1, 60):
        builder.add_document(torch.arange(length), [length])
    builder.finalize(f"{prefix}.idx")


def test_a_dataset_from_megatrons_own_builder_trains(tmp_path):
    in_a_process(write_with_megatron, tmp_path / "data")
    command = f"--recipe tiny-dense {SMALL} --num-layers 1 --train-iters 1 --data-path {tmp_path}/data"
    assert "Give --vocab-size" in train(command, succeeds=False).output
    assert "holds token id" in train(f"{command} --vocab-size 20", succeeds=False).output
    assert train(f"{command} --vocab-size 60").losses == pytest.approx([np.log(60)], abs=0.1)
