"""A few draws of `scripts/sampler`, and that it tells a wrong run from a right one."""

from dataclasses import replace

import pytest

from scripts.sampler.draws import draw
from scripts.sampler.models import MODELS
from scripts.sampler.trials import Trials


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    return Trials(tmp_path_factory.mktemp("sampler"))


@pytest.mark.parametrize("number", range(1, 7))
def test_a_draw_matches_one_unbroken_rank(trials, number):
    outcome = trials.judge(draw(number))
    assert outcome.verdict == "passed", outcome.detail


@pytest.mark.parametrize(
    ("flags", "verdict", "detail"),
    [("--weight-decay 0.2", "FAILED", "loss is"), ("--seq-length 0", "refused", "--seq-length")],
)
def test_a_run_that_differs_does_not_pass(trials, flags, verdict, detail):
    drawn = draw(3)
    outcome = trials.judge(replace(drawn, legs=tuple(replace(leg, flags=f"{leg.flags} {flags}") for leg in drawn.legs)))
    assert outcome.verdict == verdict and detail in outcome.detail


def test_a_number_gives_one_draw_and_300_have_every_model_and_event():
    draws = [draw(number) for number in range(300)]
    assert draws[17] == draw(17) and len({replace(drawn, number=0) for drawn in draws}) == 300
    assert {drawn.model for drawn in draws} == set(MODELS)
    assert {event for drawn in draws for event in drawn.events} == {"skip", "evaluate", "resume", "resume elsewhere"}
    assert {leg.world for drawn in draws for leg in drawn.legs} >= {1, 2, 3, 4, 8}
