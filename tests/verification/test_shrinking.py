"""`--shrink` keeps the kinds of layer and the parallel axes, and gives a job that `plan` accepts."""

import pytest

from scripts.sampler.draws import draw
from yunmo_megatron.config.recipe import built_in_recipes
from yunmo_megatron.model.totals import count_parameters
from yunmo_megatron.planning.plan import make_plan
from yunmo_megatron.verification.requests import recipes_of
from yunmo_megatron.verification.setups import Setup
from yunmo_megatron.verification.shrinking import shrunk


def assert_shrinks(flags, device, world=None):
    job = Setup.of(make_plan(recipes_of(flags), lambda: device), world, None, ())
    small, notes = shrunk(job, None)
    small.plan()
    before, after = job.run.geometry, small.run.geometry
    assert set(after.symbols) == set(before.symbols) and small.axes.keys() == job.axes.keys()
    assert small.patches.keys() == job.patches.keys() and after.hidden % 128 == before.hidden % 128
    assert small.run.patches.get("activation-checkpointing", {}).get("keep_layers", 0) <= 1
    assert count_parameters(after) < 60e6 and small.world <= 16
    assert (after.hidden != before.hidden) == (f"--hidden-size {before.hidden} -> {after.hidden}" in notes[0])


@pytest.mark.parametrize("recipe", built_in_recipes())
def test_each_recipe(recipe):
    assert_shrinks(f"--recipe {recipe}", "cuda")


@pytest.mark.parametrize("number", [number for number in range(24) if "lengths" not in draw(number).maths])
def test_a_drawn_set_up_at_a_large_width(number):
    drawn = draw(number)
    flags = (
        f"{drawn.maths.replace('--audit-interval 1', '')} {drawn.legs[0].flags} --hidden-size 4096 --seq-length 6144"
    )
    assert_shrinks(flags, "cpu", drawn.legs[0].world)
