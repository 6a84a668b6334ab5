"""MuonClip's kernels, and MuonClip outside Megatron on them."""

import pytest
import torch

from tests.compare import assert_close
from tests.gpu.test_restart import DETERMINISTIC
from tests.gpu.test_training import BATCH, DENSE
from tests.optim.cases import check_whole_matrices
from tests.optim.models import build
from tests.optim.test_any_trainer import check_the_trainer
from tests.patches.test_muon import check_clipping
from yunmo_megatron.optim import chain, muonclip_for_model
from yunmo_megatron.optim.operations import run_chain

pytestmark = pytest.mark.gpu


def test_the_trainer_with_accelerates_fsdp2_trains_saves_and_resumes(tmp_path):
    check_the_trainer(tmp_path, "FULL_STATE_DICT", gpu=True)


def step_and_largest_logit(kind, device, dtype):
    model = build(kind, hidden_size=256, **({"head_dim": 64} if kind != "gpt2" else {})).bfloat16().to(device, dtype)
    optimizer = muonclip_for_model(model, lr=0.1, qk_clip_tau=5.0)
    tokens = (torch.arange(512, device=device) * 7 % 61).view(2, -1)
    model(tokens, labels=tokens).loss.backward()
    for param in model.parameters():
        param.grad = torch.randn(param.shape).bfloat16().to(param)
    optimizer.step()
    return [*model.parameters(), optimizer.clipper.max_logit]


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gpt_oss"])
def test_bf16_weights_take_the_step_and_the_clip_of_fp32_on_a_cpu(kind):
    expected = step_and_largest_logit(kind, "cpu", torch.float32)
    assert_close(step_and_largest_logit(kind, "cuda", torch.bfloat16), expected, 2e-2)


def test_whole_matrices_take_the_formulas_step_in_batches():
    check_whole_matrices("cuda")


def test_the_kernels_clip_gradients_as_megatron_does(start, tmp_path):
    command = f"{DENSE} {BATCH} --load {start(f'{DENSE} --patch cpu')} --bf16 --deterministic-mode --lr 0"
    check_clipping(command, tmp_path, gpu=True, environment=DETERMINISTIC)


@pytest.mark.parametrize(
    "shape", [(1, 128, 64), (3, 8, 8), (2, 264, 72), (5, 648, 1000), (40, 1024, 1152), (1, 2048, 2048)]
)
def test_a_chain_of_symmetric_products_is_fp64s_and_repeats_to_the_bit(shape):
    x = (torch.randn(shape, device="cuda") / (shape[1] ** 0.5 + shape[2] ** 0.5)).half()
    products = chain.GRAM, *chain.multiplier(((1.5, -0.7, 0.2), (1.4, -0.6, 0.2), (1.3, -0.4, 0.1)))
    slots = [x.new_full((4, *shape[:2], shape[1]), torch.nan) for _ in range(5)]
    for own in slots:
        run_chain(x, own, products)
    run_chain(x.double(), exact := slots[0].double(), products)
    assert_close(list(slots[0]), list(exact), 3e-3)
    assert all(torch.equal(own.mT, slots[0]) for own in slots)
