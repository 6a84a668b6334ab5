"""`plan`'s count of weights, gradients and optimizer state, against the tensors of a rehearsed rank."""

import pytest

from tests.rehearsal.runs import rehearse
from tests.runs import EP

MODEL = (
    "--recipe tiny-moe --hybrid-layer-pattern K-+E --hidden-size 256 --ffn-hidden-size 512 --bf16 --seq-length 16 "
    f"--vocab-size 384 --micro-batch-size 1 {EP} 2 --world-size 64 --global-batch-size 64 --use-distributed-optimizer"
)


@pytest.mark.parametrize(
    ("optimizer", "is_padded"),
    [("", False), ("--patch muonclip", True), ("--patch muonclip --layer-wise-param-layout compact", False)],
)
def test_the_state_on_many_data_parallel_ranks(optimizer, is_padded):
    (own,) = rehearse(f"{MODEL} {optimizer}")["ranks"]
    state = own["measured"]["state_gib"]
    assert own["planned"]["state_gib"] == pytest.approx(sum(state.values()), rel=0.05)
    assert state["gradients"] == pytest.approx(2 * state["weights"], rel=0.05) and state["optimizer"] > 0
    assert (state["weights"] * 2**30 > 20e6) == is_padded  # the model has a million weights
