"""The audit catches ranks that have come apart. Faults are put into the real data and the real weights."""

import os
import random
from functools import partial

import pytest
import torch

from tests.runs import CP, EP, PP, TP, train
from yunmo_megatron.checkpoints.files import latest_checkpoint
from yunmo_megatron.training.checksums import tensor_checksums

SMALL = "--seq-length 32 --micro-batch-size 1 --global-batch-size 4 --train-iters 4"
DENSE = f"--recipe tiny-dense --num-layers 2 {SMALL}"
TIED = f"{DENSE} --set megatron.untie-embeddings-and-output-weights=false"


def alter_a_token_in_step_3():
    from megatron.core.datasets.gpt_dataset import GPTDataset

    def altered(self, index):
        sample = read(self, index)
        if index == 9 and os.environ["RANK"] == "1":
            sample["tokens"] = sample["tokens"].clone()
            sample["tokens"][5] ^= 1
        return sample

    read, GPTDataset.__getitem__ = GPTDataset.__getitem__, altered


def flip_a_bit_in_step_3(name):
    from megatron.training.global_vars import get_train_state

    def flip(module, args):
        weight = next((weight for own, weight in module.named_parameters() if own.endswith(name)), None)
        if weight is not None and not flipped and get_train_state().iteration == 2 and os.environ["RANK"] == "1":
            flipped.append(weight.data.view(-1).view(torch.int32)[3].bitwise_xor_(1 << 4))

    flipped = []
    torch.nn.modules.module.register_module_forward_pre_hook(flip)


@pytest.mark.parametrize(
    ("world", "layout"), [(2, f"{PP} 2"), (4, f"{TP} 2 {CP} 2 --patch ulysses")], ids=["pp", "tp-cp"]
)
def test_a_wrong_batch_is_caught_in_its_step(tmp_path, world, layout):
    command = f"{DENSE} {layout} --save {tmp_path} --save-interval 1"
    run = train(command, world, succeeds=False, prepare=alter_a_token_in_step_3)
    assert run.statuses == [1] * world and "different ones in step 3" in run.output and "labels" not in run.output
    assert ("tokens: rank 1 against ranks 0, 2, 3" if world == 4 else "tokens: rank 1 against rank 0") in run.output
    assert latest_checkpoint(tmp_path).name == "iter_0000002"


@pytest.mark.parametrize(
    ("flags", "world", "weight", "ranks"),
    [
        (f"{DENSE} --audit-interval 3", 4, "layers.1.mlp.linear_fc1.weight", "rank 1 against ranks 0, 2, 3"),
        (f"{DENSE} {TP} 2 --save-interval 3", 2, "final_layernorm.weight", "rank 1 against rank 0"),
        (f"{TIED} {PP} 2 --audit-interval 1", 2, "output_layer.weight", "rank 1 against rank 0"),
        (
            f"--recipe tiny-moe --hybrid-layer-pattern KE {SMALL} {EP} 2 --audit-interval 3",
            4,
            "local_experts.0.linear_fc2.weight",
            "rank 3 against rank 1",
        ),
    ],
    ids=["dp", "tp-before-a-save", "tied", "experts"],
)
def test_a_flipped_bit_is_caught(tmp_path, flags, world, weight, ranks):
    run = train(f"{flags} --save {tmp_path}", world, succeeds=False, prepare=partial(flip_a_bit_in_step_3, weight))
    assert run.statuses == [1] * world and "After step 3" in run.output and f"{weight}: {ranks}" in run.output
    assert run.output.count("\n  - ") == 1 and latest_checkpoint(tmp_path) is None


def test_the_audit_can_be_switched_off():
    assert len(train(f"{DENSE} {PP} 2 --no-audit", 2, prepare=alter_a_token_in_step_3).losses) == 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float64])
def test_any_flipped_bit_changes_a_checksum(dtype):
    rng = random.Random(0)
    for _ in range(200):
        weight = torch.randn(rng.choice([1, 7, 256, 1000, 4096]), rng.choice([1, 3, 64])).to(dtype)
        flipped = weight.clone()
        raw = flipped.view(-1).view(torch.uint8)
        raw[rng.randrange(len(raw))] ^= 1 << rng.randrange(8)
        first, same, other = tensor_checksums([weight, weight.T.contiguous().T, flipped], "cpu").tolist()
        assert first == same != other
