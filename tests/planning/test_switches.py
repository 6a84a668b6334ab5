"""A seeded sample of `scripts/sweep_switches.py`."""

import random
import runpy
from pathlib import Path

import pytest

SWEEP = runpy.run_path(str(Path(__file__).parents[2] / "scripts/sweep_switches.py"))


@pytest.mark.parametrize("switch", sorted(random.Random(0).sample(SWEEP["switches"](), 24)))
def test_a_switch_trains_or_is_refused_alike_by_plan_and_train(switch):
    outcome = SWEEP["try_switch"](switch, SWEEP["DENSE"])
    assert outcome.verdict != "FAILED", outcome.detail
