"""QK-Clip inside Megatron. Logits are measured apart from the project's own tracking, in fp64."""

import gc
import json
import resource
import tempfile
from functools import partial
from pathlib import Path

import pytest
import torch

from tests import oracles
from tests.runs import CP, SMALL, TP, tensors, train

DENSE = "--recipe tiny-dense --num-layers 1"
MULTI_HEAD = f"{DENSE} --num-query-groups 8 --set megatron.disable-bias-linear=false"
FROZEN = "--lr 0 --weight-decay 0 --finetune --train-iters 1"


def record_logits(path):
    from yunmo_patches.mcore.attention.core import CoreAttention

    def observe(module, args):
        if isinstance(module, CoreAttention):
            with path.open("a") as file:
                print(json.dumps(oracles.logits(*args[:2], scale=module.scale).amax((0, 2, 3)).tolist()), file=file)

    torch.nn.modules.module.register_module_forward_pre_hook(observe)


def first_batch_logits(model, checkpoint):
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "logits")
        train(f"{model} {SMALL} {FROZEN} --load {checkpoint}", prepare=partial(record_logits, path))
        return torch.tensor(list(map(json.loads, path.read_text().splitlines())), dtype=torch.float64).amax(0)


@pytest.mark.parametrize(
    ("model", "rows_of_a_head", "flags"),
    [
        pytest.param(MULTI_HEAD, 2 * (8 + 8), f"{CP} 2 --patch ulysses", id="multi-head"),
        pytest.param(f"{DENSE} --attention-output-gate", 8, f"{CP} 2 --patch ulysses", id="grouped-gated"),
        pytest.param("--recipe tiny --hybrid-layer-pattern K-+-", 24 + 16, f"{CP} 2 --patch ulysses", id="mla"),
        pytest.param(MULTI_HEAD, 2 * (8 + 8), "--use-distributed-optimizer", id="masters-elsewhere"),
    ],
)
def test_a_replayed_batch_brings_clipped_heads_to_tau(start, tmp_path, model, rows_of_a_head, flags):
    before = first_batch_logits(model, start(model))
    tau = float(before.quantile(0.5))
    clip = f"--patch muonclip --set muonclip.qk_clip_tau={tau} --load {start(model)} --save {tmp_path}"
    (record,) = train(f"{model} {SMALL} {FROZEN} {clip} {TP} 2 {flags}", 4).records
    after, clipped = first_batch_logits(model, tmp_path), before > tau
    assert record["clipped_heads"] == clipped.sum() == len(before) // 2
    assert record["max_logit"] == pytest.approx(before.max().item(), rel=1e-5) and not record["max_logit_is_bound"]
    assert after[clipped].tolist() == pytest.approx([tau] * len(after[clipped]), rel=1e-5)
    assert torch.equal(after[~clipped], before[~clipped])
    old, new = tensors(start(model)), tensors(tmp_path)
    changed = {key: old[key] != new[key] for key in old if not key.startswith("optimizer")}
    rows = sum((own if key.endswith("bias") else own.any(-1)).sum() for key, own in changed.items())
    assert rows == clipped.sum() * rows_of_a_head


def test_bf16_copies_move_with_masters_that_another_rank_owns(start, tmp_path):
    command = f"{MULTI_HEAD} {SMALL} {FROZEN} --bf16 --patch muonclip --set muonclip.qk_clip_tau=0.5"
    command += f" --load {start(MULTI_HEAD)} --train-iters 3"
    run = train(f"{command} --use-distributed-optimizer --save {tmp_path}/two", 2)
    alone = train(f"{command} --save {tmp_path}/one")
    assert run.records[0]["clipped_heads"] == 8
    assert [r["max_logit"] for r in run.records] == [r["max_logit"] for r in alone.records]
    two, one = (tensors(tmp_path / name, "decoder.") for name in ("two", "one"))
    assert all(torch.equal(two[key], one[key]) for key in one)


def test_under_qk_norm_it_says_that_it_cannot_clip():
    run = train(f"{DENSE} {SMALL} --qk-layernorm --train-iters 1 --patch muonclip --set muonclip.qk_clip_tau=0.1")
    assert "QK-norm" in run.output and run.records[0]["max_logit"] > 0.1 and run.records[0]["clipped_heads"] == 0


def record_memory(path):
    from yunmo_megatron.training.metrics import MetricsFile

    append = MetricsFile.append

    def append_with_memory(self, record):
        if record["step"] in (200, 1000):
            gc.collect()
            alive = gc.get_objects()
            tensor_count = sum(issubclass(type(own), torch.Tensor) for own in alive)
            with path.open("a") as file:
                print(tensor_count, len(alive), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024, file=file)
        append(self, record)

    MetricsFile.append = append_with_memory


def test_1000_steps_keep_memory_flat_and_evaluation_does_not_feed_the_clip(tmp_path):
    command = "--recipe tiny --hybrid-layer-pattern K+ --seq-length 16 --global-batch-size 2 --split 98,2,0"
    command += " --patch muonclip,kda-serial --set muonclip.qk_clip_tau=0.05 --log-interval 100"
    evaluating = "--train-iters 1000 --eval-interval 10 --eval-iters 1"
    run = train(f"{command} {evaluating}", prepare=partial(record_memory, tmp_path / "memory"))
    early, late = (list(map(float, line.split())) for line in (tmp_path / "memory").read_text().splitlines())
    print(f"tensors, objects and peak MiB at step 200: {early}; at step 1,000: {late}")
    assert late[0] == early[0] and late[1] - early[1] < 400 and late[2] - early[2] < 8
    quiet = train(f"{command} --train-iters 1000 --exit-interval 35")
    for key in ("loss", "max_logit", "clipped_heads"):
        assert [record[key] for record in quiet.records] == [record[key] for record in run.records[:35]]
