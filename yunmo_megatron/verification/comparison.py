"""Measuring tolerances on the plain model, and holding a job's recording against a reference's."""

import math
from collections.abc import Iterator, Sequence
from typing import get_args

import torch

from yunmo_megatron.verification.recordings import Key, Recording, deviations, fitted
from yunmo_megatron.verification.results import Check, Kind
from yunmo_megatron.verification.rounding import FP32, Rounding

Tolerances = dict[tuple[Kind, str], float]
"""For each kind and name of tensor, in the order of computation."""
_MARGIN, _MARGIN_IN_FP32 = 5.0, 20.0
"""Tolerances are this many times the measured movement. In fp32, long sums add more error than single roundings."""
_COARSE_UPDATE = 0.01
"""A small step is a few of its weight's roundings. Those alone raise an update's tolerance no further than this."""
_EXACT: tuple[Kind, ...] = "weight", "input", "routes"
_FORWARD: tuple[Kind, ...] = "input", "output", "routes"
_REQUIRED: tuple[Kind, ...] = "loss", "gradient", "update"
"""A job that lacks one of these differs. It may well compute the others where no hook sees them."""


def measure_tolerances(job: Recording, plain: Recording, moved: Sequence[Recording], rounding: Rounding) -> Tolerances:
    """From how far each tensor of `plain` is from those of its perturbed runs, `moved`, in the worst step."""

    def measure(key: Key, slack: float) -> float:
        least = rounding.optimizer if key.kind in ("norm", "update") else rounding.activations
        errors = filter(math.isfinite, (_error(key, other, plain, job, slack) for other in moved))
        return (_MARGIN_IN_FP32 if least == FP32 else _MARGIN) * max([least, *errors])

    tolerances: Tolerances = {}
    for key in sorted((key for key in plain.pieces if key.step), key=_place_in_a_step):
        tolerance = 0.0 if key.kind in _EXACT else measure(key, 0.0)
        if key.kind == "update" and tolerance > _COARSE_UPDATE:
            tolerance = max(_COARSE_UPDATE, measure(key, FP32))
        tolerances[key[1:]] = max(tolerances.get(key[1:], 0.0), tolerance)
    return tolerances


def compare(job: Recording, reference: Recording, tolerances: Tolerances) -> list[Check]:
    """A check for each tensor and step, in the order of computation."""
    return list(_checks(job, reference, tolerances))


def uncompared(job: Recording, reference: Recording, checks: Sequence[Check]) -> list[str]:
    """What either side recorded, and no check covers."""
    done = {Key(check.step, check.kind, check.tensor) for check in checks}
    left = (key for key in (*reference.pieces, *job.pieces) if key.step and key not in done)
    return list(dict.fromkeys(f"{key.name} ({key.kind})" for key in left))


def _checks(job: Recording, reference: Recording, tolerances: Tolerances) -> Iterator[Check]:
    for step in range(1, max(key.step for key in reference.pieces) + 1):
        for (kind, name), tolerance in tolerances.items():
            key = Key(step, kind, name)
            if key in reference.pieces and key in job.pieces:
                slack = FP32 * (kind == "update" and tolerance >= _COARSE_UPDATE)
                yield Check(step, kind, name, _error(key, job, reference, job, slack), tolerance)
            elif key in reference.pieces and kind in _REQUIRED:
                yield Check(step, kind, name, math.inf, tolerance)


def _place_in_a_step(key: Key) -> int:
    return get_args(Kind).index("output" if key.kind in _FORWARD else key.kind)


def _error(key: Key, actual: Recording, reference: Recording, job: Recording, slack: float) -> float:
    """The relative distance of `actual`'s worst copy from the reference; for activations, at the worst token.

    Each entry may be off by `slack` times its size for nothing.
    """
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
    if slack:
        away = (away - slack * expected.abs()).clamp(min=0)
    unit = (fitted(expected, shape, origin) - origin).double()
    if key.kind in _FORWARD:
        error, size = away.norm(dim=1).max(), unit.square().sum(1).mean().sqrt()
    else:
        error, size = away.norm(), unit.norm()
    return float((error / (size or 1.0)).nan_to_num(math.inf, math.inf))
