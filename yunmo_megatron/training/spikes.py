"""Telling a spike of the loss or of the gradient norm from the noise of ordinary training."""

import math
import statistics
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import pairwise

from yunmo_megatron.checkpoints.decisions import Cause

_WINDOW, _LEVEL_STEPS, _FEWEST_STEPS = 100, 10, 3
_LEAST_RISE = {"loss_spike": 0.1, "grad_norm_spike": 2.0}
"""As a share of the recent level. A very smooth curve would else make any bump a spike."""


class SpikeDetector:
    """A spike is more than `sigmas` standard deviations of the noise above the median of the last ten steps.

    The noise is measured from one step to the next, so that the steep fall of a run's first steps hides no spike.
    """

    def __init__(self, sigmas: float, history: Iterable[Sequence[float | None]] = ()) -> None:
        self.sigmas = sigmas
        self.history = deque(history, _WINDOW)
        """The loss and the gradient norm of the latest steps that made an update; None where one is not measured."""

    def judge(self, loss: float | None, grad_norm: float | None) -> Cause | None:
        """What is wrong with a step that has these figures, if anything."""
        if not all(value is None or math.isfinite(value) for value in (loss, grad_norm)):
            return "non_finite"
        causes: tuple[Cause, Cause] = "loss_spike", "grad_norm_spike"
        for column, (cause, value) in enumerate(zip(causes, (loss, grad_norm), strict=True)):
            past = [figure for figures in self.history if (figure := figures[column]) is not None]
            if value is not None and len(past) >= _FEWEST_STEPS and value > self._limit(past, _LEAST_RISE[cause]):
                return cause
        return None

    def _limit(self, past: Sequence[float], least_rise: float) -> float:
        level = statistics.median(past[-_LEVEL_STEPS:])
        noise = math.hypot(*(after - before for before, after in pairwise(past))) / math.sqrt(2 * (len(past) - 1))
        doubt = max(1.0, _LEVEL_STEPS / len(past))  # a few steps say little about the noise
        return level + doubt * max(self.sigmas * (noise or 1e-300), least_rise * abs(level))  # `sigmas` may be inf
