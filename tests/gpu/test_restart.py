"""Under `--deterministic-mode` a restart on the GPU changes no bit."""

import pytest

from tests.gpu.test_training import BATCH, DENSE, HYBRID
from tests.runs import train
from tests.training.test_resume import assert_identical

pytestmark = pytest.mark.gpu
DETERMINISTIC = {"NCCL_ALGO": "Ring", "CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NVTE_ALLOW_NONDETERMINISTIC_ALGO": "0"}


@pytest.mark.parametrize(
    "model", [f"{DENSE} --hidden-dropout 0.1", f"{HYBRID} --patch muonclip"], ids=["dense", "hybrid"]
)
def test_a_resumed_run_is_the_unbroken_one(tmp_path, model):
    command = f"{model} {BATCH} --bf16 --deterministic-mode --train-iters 6 --iterations-to-skip 2 --save-interval 3"
    whole = train(f"{command} --save {tmp_path}/whole", gpu=True, environment=DETERMINISTIC)
    command += f" --load {tmp_path}/whole --ckpt-step 3 --save {tmp_path}/resumed"
    resumed = train(command, gpu=True, environment=DETERMINISTIC)
    assert resumed.losses == whole.losses[2:]
    assert_identical(tmp_path / "resumed", tmp_path / "whole")
