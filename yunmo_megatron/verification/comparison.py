"""Measuring tolerances on the plain model, and holding a job's recording against a reference's."""

import math
from collections.abc import Iterator, Sequence
from typing import get_args

import torch

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.verification.recordings import Key, Recording, deviations, fitted
from yunmo_megatron.verification.results import Check, Kind
from yunmo_megatron.verification.rounding import FP32, Rounding

Tolerances = dict[tuple[Kind, str], float]
"""For each kind and name of tensor, in the order of computation."""
_MARGIN, _MARGIN_IN_FP32 = 5.0, 20.0
"""Tolerances are this many times the measured movement. In fp32, long sums add more error than single roundings."""
_EXACT: tuple[Kind, ...] = "weight", "input", "routes"
_FORWARD: tuple[Kind, ...] = "input", "output", "routes"


def measure_tolerances(job: Recording, plain: Recording, moved: Sequence[Recording], rounding: Rounding) -> Tolerances:
    """From how far each tensor of `plain` is from those of its perturbed runs, `moved`, in the worst step."""
    movements: Tolerances = {}
    for key in sorted((key for key in plain.pieces if key.step), key=_place_in_a_step):
        errors = [] if key.kind in _EXACT else [_error(key, other, plain, job) for other in moved]
        movements[key[1:]] = max([movements.get(key[1:], 0.0), *filter(math.isfinite, errors)])

    def tolerance(kind: Kind, movement: float) -> float:
        least = rounding.optimizer if kind in ("norm", "update") else rounding.activations
        return 0.0 if kind in _EXACT else (_MARGIN_IN_FP32 if least == FP32 else _MARGIN) * max(movement, least)

    return {(kind, name): tolerance(kind, movement) for (kind, name), movement in movements.items()}


def compare(job: Recording, reference: Recording, tolerances: Tolerances) -> list[Check]:
    """A check for each tensor and step, in the order of computation."""
    names = [{key.name for key in side.pieces if key.kind in ("weight", "update")} for side in (job, reference)]
    if unknown := sorted(names[0] - names[1]):
        raise ConfigError(
            f"The job has the weight {unknown[0]}, and the reference has not. If a patch adds it, declare that patch "
            "with changes_maths=True."
        )
    return list(_checks(job, reference, tolerances))


def _checks(job: Recording, reference: Recording, tolerances: Tolerances) -> Iterator[Check]:
    for step in range(1, max(key.step for key in reference.pieces) + 1):
        for (kind, name), tolerance in tolerances.items():
            key = Key(step, kind, name)
            # A weight that the job leaves out of its optimizer has neither a gradient nor an update there.
            if key in reference.pieces and (key in job.pieces or kind in ("gradient", "update")):
                yield Check(step, kind, name, _error(key, job, reference, job), tolerance)


def _place_in_a_step(key: Key) -> int:
    return get_args(Kind).index("output" if key.kind in _FORWARD else key.kind)


def _error(key: Key, actual: Recording, reference: Recording, job: Recording) -> float:
    """The relative distance of `actual`'s worst copy from the reference; for activations, at the worst token."""
    pieces = actual.pieces.get(key, [])
    if key.kind == "weight":  # each copy must be the master weight, rounded
        expected = job.weights_before(key.step, key.name).to(pieces[0].values.dtype).float()
    else:
        expected = reference.whole(key)
    shape = pieces[0].shape if pieces else expected.shape
    if key.kind in _FORWARD and shape != expected.shape:
        return math.inf
    origin = fitted(job.weights_before(key.step, key.name), shape) if key.kind == "update" else torch.zeros(shape)
    # Rows that only one side has are the vocabulary's padding, and are passed over.
    away = fitted(deviations(pieces, fitted(expected, shape), origin), expected.shape).double()
    unit = (fitted(expected, shape, origin) - origin).double()
    if key.kind in _FORWARD:
        error, size = away.norm(dim=1).max(), unit.square().sum(1).mean().sqrt()
    else:
        error, size = away.norm(), unit.norm()
    return float((error / (size or 1.0)).nan_to_num(math.inf, math.inf))
