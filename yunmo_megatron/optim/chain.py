"""The symmetric products of one round of the Newton-Schulz iteration, as a list that a kernel can run whole.

All matrices of a round are polynomials in the Gram matrix R, so all of their products are symmetric. They lie in a few
numbered slots. Step k has `P_k = a I + Z_k`, with `Z_k = b R + c R^2`, and leaves `R <- P_k R P_k`.
"""

import functools
from typing import NamedTuple

from yunmo_megatron.optim.coefficients import Quintic

X = -1
"""In place of a slot: the wide matrix itself."""
_R, _SPARE, _FIRST_Z = range(3)


class Product(NamedTuple):
    """`out = alpha * left @ right.mT + beta * left + diagonal * I`, where `out`, `left` and `right` are slots."""

    out: int
    left: int
    right: int
    alpha: float = 1.0
    beta: float = 0.0
    diagonal: float = 0.0


GRAM = Product(_R, X, X)


@functools.cache
def multiplier(quintics: tuple[Quintic, ...]) -> tuple[Product, ...]:
    """The products that follow `GRAM`. The last gives the product of the steps' P.

    The terms `a I` are added outside the products where that is possible, since 16 bits would round a large diagonal.
    """
    *earlier, (a, b, c) = quintics
    last = Product(_SPARE, _R, _R, c, b, a)
    forwards, backwards = list[Product](), list[Product]()
    for z, (a, b, c) in enumerate(earlier, _FIRST_Z):
        forwards += [Product(z, _R, _R, c, b), Product(_SPARE, _R, z, beta=a), Product(_R, _SPARE, z, beta=a)]
        out, so_far = (_R, _SPARE) if (len(earlier) - (z - _FIRST_Z)) % 2 else (_SPARE, _R)
        backwards.insert(0, Product(out, so_far, z, beta=a))
    return *forwards, last, *backwards
