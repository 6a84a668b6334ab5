"""The `model` section's keys for routers are refused where they could not act. `tests/hub` holds their maths."""

import pytest

from yunmo_megatron.cli import main


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--set model.moe_renormalize=false --batch-invariant-mode", "cannot honour model.moe_renormalize"),
        ("--recipe tiny-dense --num-experts 4 --set model.moe_renormalize=false", "is for sigmoid scores"),
        ("--set model.moe_group_top_scores=3 --moe-router-num-groups 2 --moe-router-group-topk 1", "the 2 experts"),
        ("--set model.moe_group_top_scores=0", "positive whole number"),
        ("--set model.mla_yarn_beta_fast=true", "positive number"),
    ],
)
def test_plan_refuses(flags, message, capsys):
    assert main(["plan", "--device", "cuda", "--recipe", "tiny-moe", *flags.split()]) == 2
    assert message in capsys.readouterr().err
