"""The coefficients of the polynomial `a x + b x^3 + c x^5` that a Newton-Schulz step applies to singular values."""

Quintic = tuple[float, float, float]
"""The coefficients `(a, b, c)` of one step."""

_SCHEDULES: dict[str, list[Quintic]] = {
    "keller": [(3.4445, -4.7750, 2.0315)],
    # The Polar Express (arXiv:2505.16932), with its safety factor of 1.01 against rounding errors.
    "polar_express": [
        (8.2051, -22.9019, 16.4607),
        (4.0664, -2.8612, 0.5184),
        (3.9096, -2.8234, 0.5250),
        (3.2856, -2.4153, 0.4853),
        (2.2779, -1.6198, 0.3985),
        (1.8726, -1.2307, 0.3585),
        (1.8564, -1.2132, 0.3568),
        (1.8750, -1.2500, 0.3750),
    ],
}


def schedule(name: str, steps: int) -> list[Quintic]:
    """The coefficients of `steps` steps under the schedule `name`, "keller" or "polar_express".

    If there are more steps than the schedule has entries, its last entry repeats.
    """
    if name not in _SCHEDULES:
        raise ValueError(f"coefficients must be one of {sorted(_SCHEDULES)}, got {name!r}")
    if type(steps) is not int or steps < 1:
        raise ValueError(f"steps must be a positive integer, got {steps!r}")
    return [_SCHEDULES[name][min(step, len(_SCHEDULES[name]) - 1)] for step in range(steps)]
