"""Flags that launch scripts commonly have train what they train in Megatron."""

import json
import re

import pytest
import sentencepiece
import torch
from transformers import AutoModelForCausalLM

from tests.compare import assert_close
from tests.conftest import cut_text
from tests.runs import CP, SMALL, TP, cached_gradients, cached_train, gradients, tensors, train, yunmo
from tests.training.test_scripts import DENSE, run  # noqa: F401  (a fixture)
from tests.training.test_scripts import SMALL as SHORT
from yunmo_megatron.checkpoints.files import MANIFEST, SAVING
from yunmo_megatron.data.builtin import builtin_documents
from yunmo_megatron.hub.checkpoint_files import CheckpointReader


@pytest.mark.parametrize(("world", "layout"), [(1, ""), (2, f"{CP} 2 --patch ulysses")], ids=["alone", "cp"])
def test_selective_recompute_gives_the_plain_gradients(start, world, layout):
    flags, checkpoint = f"--recipe tiny-dense {SMALL}", start("--recipe tiny-dense")
    selective = "--recompute-granularity selective --recompute-modules core_attn mlp --cross-entropy-loss-fusion"
    result, actual = gradients(f"{flags} {selective} {layout}", checkpoint, world)
    assert re.search(r"activation-checkpointing +│ off: it stepped aside +│ Selective", result.output)
    assert_close(actual, cached_gradients(flags, checkpoint)[1], 1e-4)


def test_reset_attention_mask_is_megatrons_own_masked_attention(run, start, short_documents):  # noqa: F811
    flags = f"--load {start(DENSE)} --finetune --reset-attention-mask --reset-position-ids --eod-mask-loss"
    stock = run(DENSE, flags)
    assert re.search(r"attention-init +│ off: it stepped aside", stock.output)
    ours = f"{DENSE} {SHORT} --data-path {short_documents} {flags}"
    train(f"{ours} {CP} 2 --patch ulysses", 2).assert_losses_match(stock, 1e-5)
    assert train(ours.replace("--reset-attention-mask", "")).losses[0] != pytest.approx(stock.losses[0], rel=1e-5)


@pytest.mark.parametrize("model", ["--recipe tiny", "--recipe tiny-dense --qk-layernorm --normalization LayerNorm"])
def test_zero_centred_norms_train_as_plain_ones_do(tmp_path, model):
    """Norms have no weight decay, so only what is stored differs."""
    flags = f"{model} {SHORT} --lr-warmup-iters 0 {TP} 2 --sequence-parallel"
    train(f"{flags} --apply-layernorm-1p --save {tmp_path}", 2).assert_losses_match(train(flags, 2), 1e-5)
    final = next(value for key, value in tensors(tmp_path, "decoder.final").items() if key.endswith("weight"))
    assert 0 < final.abs().max() < 0.1


@pytest.mark.parametrize("model", ["--recipe tiny", "--recipe tiny-dense --tiktoken-pattern v2 --moe-router-topk 4"])
def test_zero_centred_norms_and_idle_flags_are_exported(tmp_path, model):
    exported = []
    for name, flag in (("plain", ""), ("centred", "--apply-layernorm-1p")):
        train(f"{model} {SHORT} --train-iters 2 {flag} --save {tmp_path / name}")
        assert yunmo(f"export-hf {tmp_path / name} --output {tmp_path / name}-hf")[0] == [0]
        exported.append(AutoModelForCausalLM.from_pretrained(f"{tmp_path / name}-hf").state_dict())
    torch.testing.assert_close(*exported, rtol=0, atol=2e-4)


def test_a_ramp_runs_to_the_end_by_samples_and_by_steps(tmp_path):
    """The data is so short that the number of passes over it has to be right."""
    (tmp_path / "text.txt").write_text("a few words, again and again " * 9)
    assert yunmo(f"prepare {tmp_path}/text.txt --output {tmp_path}/text")[0] == [0]
    flags = f"{DENSE} --seq-length 32 --data-path {tmp_path}/text --rampup-batch-size 2 2 12 --save-interval 9"
    flags += f" --tensorboard-dir {tmp_path}/board --log-memory-to-tensorboard"
    by_samples = "--train-samples 33 --set megatron.lr-warmup-iters=false"
    for name, length in (("samples", by_samples), ("steps", "--train-iters 7")):
        log = train(f"{flags} {length} --save {tmp_path / name}").log
        assert re.findall(r"global batch size: +(\d+)", log) == list("2246888")


def test_blend_files_are_the_flags_that_they_hold(tmp_path, short_documents):
    other = cut_text(tmp_path, [90])
    blend, flags = f"1e-1 {short_documents} .9 {other}", f"{DENSE} {SHORT} --train-iters 2"
    (tmp_path / "blend.txt").write_text(blend.replace(" .9", "\r\n.9"))
    (tmp_path / "splits.json").write_text(json.dumps({"train": blend, "valid": [str(other)], "test": None}))
    expected = train(f"{flags} --data-path {blend}").losses
    assert train(f"{flags} --data-args-path {tmp_path}/blend.txt").losses == expected
    assert train(f"{flags} --per-split-data-args-path {tmp_path}/splits.json --eval-iters 1").losses == expected


def test_gpt2s_two_files_are_a_tokenizer(tmp_path, short_documents):
    (tmp_path / "merges.txt").touch()
    flags = f"{DENSE} {SHORT} --data-path {short_documents} --eod-mask-loss"
    files = f"--vocab-file {tmp_path}/vocab.json --merge-file {tmp_path}/merges.txt"
    (tmp_path / "vocab.json").write_text(json.dumps({str(i): i for i in range(256)} | {"<|endoftext|>": 256}))
    assert train(f"{flags} {files}").losses == cached_train(flags).losses
    (tmp_path / "vocab.json").write_text(json.dumps({str(i): i for i in range(300)}))
    assert "prepared with the tokenizer bytes" in train(f"{flags} {files}", succeeds=False).output


def test_a_sentencepiece_model_sets_the_vocabulary(tmp_path, short_documents):
    lines = iter(next(iter(builtin_documents())).splitlines())
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=lines, model_prefix=tmp_path / "pieces", vocab_size=400, model_type="bpe", byte_fallback=True
    )
    flags = f"{DENSE} {SHORT} --tokenizer-type Llama2Tokenizer --tokenizer-model {tmp_path}/pieces.model"
    train(f"{flags} --mock-data --train-iters 1 --make-vocab-size-divisible-by 1 --save {tmp_path}/run")
    assert CheckpointReader(tmp_path / "run/iter_0000001").shapes["output_layer.weight"][0] == 400
    refused = train(f"{flags} --data-path {short_documents}", succeeds=False)
    assert refused.statuses == [2] and "prepared with the tokenizer bytes" in refused.output


@pytest.mark.parametrize(
    "flags",
    [
        "--verify-integrity --ckpt-assume-constant-structure --dist-ckpt-strictness raise_all",
        "--lr 1e-3 --decoupled-lr 1e-3 --decoupled-min-lr 0 --ddp-average-in-collective",
    ],
)
def test_what_these_flags_save_resumes_under_them(tmp_path, flags):
    command = f"{DENSE} {SHORT} {flags} --train-iters 3"
    unbroken = train(f"{command} --save {tmp_path} --save-interval 1").records
    for listing in tmp_path.glob("iter_0000001/integrity.json"):
        assert all((listing.parent / name).exists() for name in json.loads(listing.read_text())["files"])
    resumed = train(f"{command} --load {tmp_path} --ckpt-step 1").records
    assert [(own["loss"], own["lr"]) for own in resumed] == [(own["loss"], own["lr"]) for own in unbroken[1:]]


def test_a_released_checkpoint_whose_integrity_list_has_the_marker_of_its_save_resumes(tmp_path):
    command = f"{DENSE} {SHORT} --verify-integrity --train-iters 2"
    unbroken = train(f"{command} --save {tmp_path} --save-interval 1").losses
    step = tmp_path / "iter_0000001"
    listing, manifest = (json.loads((step / name).read_text()) for name in ("integrity.json", MANIFEST))
    listing["files"][SAVING] = next(iter(listing["files"].values()))
    (step / "integrity.json").write_text(json.dumps(listing))
    manifest["files"].pop("integrity.json", None)
    (step / MANIFEST).write_text(json.dumps(manifest))
    assert train(f"{command} --load {tmp_path} --ckpt-step 1").losses == unbroken[1:]


def test_phases_end_at_train_iters_as_at_train_samples(tmp_path):
    def steps(length, folder):
        command = f"{DENSE} --seq-length 32 --lr-warmup-iters 0 --phase-transition-iterations 2 --save {folder}"
        return [train(f"{command} --lr-decay-style constant {length}").losses for _ in range(3)]

    by_steps = steps("--train-iters 3", tmp_path / "steps")
    assert list(map(len, by_steps)) == [2, 1, 0] and by_steps == steps("--train-samples 24", tmp_path / "samples")
