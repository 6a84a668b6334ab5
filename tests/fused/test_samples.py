"""`fused-ops` counts a step's samples on the host. Here that change runs on CPU ranks."""

import functools
import sys

import pytest

from tests.compare import assert_close
from tests.runs import SMALL, tensors, train


def with_the_change():
    from yunmo_patches import attention_init
    from yunmo_patches.fused_ops import samples

    (change,), stock = samples.changes.changes, samples.count_samples_on_host
    change.hook = functools.wraps(stock)(
        lambda *given: print("counted", file=sys.__stdout__, flush=True) or stock(*given)
    )
    attention_init.patch.include(samples.changes)


@pytest.mark.parametrize("stages", [1, 2])
def test_samples_are_counted_and_weights_updated_as_without_it(tmp_path, stages):
    """With `--train-samples`, the count of samples moves the learning rate."""
    flags = f"--recipe tiny-dense --num-layers 2 {SMALL} --seq-length 32 --train-samples 12"
    flags += f" --lr-warmup-iters 0 --lr-decay-style linear --pipeline-model-parallel-size {stages}"
    ours = train(f"{flags} --save {tmp_path}/ours", stages, prepare=with_the_change)
    stock = train(f"{flags} --save {tmp_path}/stock", stages)
    assert [record["lr"] for record in ours.records] == [record["lr"] for record in stock.records]
    assert len({record["lr"] for record in ours.records}) == 3
    assert "counted" in ours.output + ours.log
    assert_close(*(tensors(tmp_path / name, "decoder.") for name in ("ours", "stock")), 1e-5)
