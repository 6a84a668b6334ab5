"""The decay between the tokens of a chunk, as factors that no strength of decay can overflow.

Token i sees an earlier token j through `exp(G_i - G_j)`, where G is the running sum of the log decay. For a matrix
product that has to become a factor of i times a factor of j: `exp(G_i - G_m) * exp(G_m - G_j)`, for some token m.

The kernels take m in the middle of a block of tokens, and start with the whole chunk as one block. If all factors are
then within range, one product serves all pairs of the block. If not, it serves the pairs that have m between them,
whose factors are at most 1, and the two halves become the blocks of the next level. Mild or bounded decay takes one
to three levels, and any decay at most six.
"""

import triton
import triton.language as tl

CHUNK = tl.constexpr(64)
TOP_LEVEL = tl.constexpr(5)
"""At level n a block has `2 << n` tokens."""
RANGE = tl.constexpr(60.0)
"""Factors lie within 2 to this power and its inverse, which leaves half of bf16's exponents to what they multiply."""
_LOG2_E = tl.constexpr(1.4426950408889634)
_FLOOR, _SHIFT = tl.constexpr(-128.0), tl.constexpr(256.0)
"""fp32 holds nothing of a state that has decayed by `exp(_FLOOR)`. Times `_SHIFT`, any weaker log decay fits fp16."""


@triton.jit
def _inverse(x: tl.tensor) -> tl.tensor:
    """`1 / x` for a positive x, in a third of the instructions of a division."""
    root = tl.rsqrt(x)
    return root * root


@triton.jit
def sigmoid_of(x: tl.tensor) -> tl.tensor:
    return _inverse(1.0 + tl.exp2(-_LOG2_E * x))


@triton.jit
def log_decay(
    raw: tl.tensor, bias: tl.tensor, rate: tl.tensor, bound: tl.tensor, GATE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The log decay for `raw`, and its derivative. `GATE` is "softplus", "bounded" or None."""
    z = raw.to(tl.float32)
    if GATE is None:
        g, slope = z, 1.0
    elif GATE == "softplus":
        z += bias
        t = tl.exp2(-_LOG2_E * tl.abs(z))
        # log(1 + t) within 2e-6 of its own size, however small t is.
        tail = -0.23543682 + t * (0.1497214 + t * (-0.066695065 + t * 0.01420518))
        g = -rate * (tl.maximum(z, 0.0) + t * (1.0 + t * (-0.49989551 + t * (0.33124881 + t * tail))))
        slope = -rate * tl.where(z > 0, 1.0, t) * _inverse(1.0 + t)
    else:
        z = rate * (z + bias)
        t = tl.exp2(-_LOG2_E * tl.abs(z))
        larger = _inverse(1.0 + t)
        g, slope = bound * tl.where(z > 0, 1.0, t) * larger, bound * rate * t * larger * larger
    return tl.where(g < _FLOOR, _FLOOR, g), slope  # a NaN stays one


@triton.jit
def summable(g: tl.tensor) -> tl.tensor:
    """The log decay in the form that a product with `signs` sums."""
    return (g * (_LOG2_E * _SHIFT)).to(tl.float16)


@triton.jit
def remainder(g: tl.tensor) -> tl.tensor:
    """What `summable` rounds away, in the same form. It matters where a strong decay leaves little of a state."""
    return (g * (_LOG2_E * _SHIFT) - summable(g).to(tl.float32)).to(tl.float16)


@triton.jit
def signs(i: tl.tensor, term: tl.tensor, token: tl.tensor) -> tl.tensor:
    """The factor of token `term`'s `summable` decay in `G_i - G_token`, to the base 2.

    Only the terms between the two tokens are summed, so a strong decay elsewhere in the chunk costs no precision.
    """
    inside = _between(term, tl.minimum(i, token) + 1, tl.maximum(i, token) + 1)
    return tl.where(inside, tl.where(i > token, 1 / _SHIFT, -1 / _SHIFT), 0.0).to(tl.float16)


@triton.jit
def factor(exponent: tl.tensor) -> tl.tensor:
    """A token's factor as the later of a pair; as the earlier, it is the reciprocal.

    One above the range belongs to no pair that is served. One below it is lost in fp32 beside the token's own term.
    """
    return tl.exp2(tl.minimum(tl.maximum(exponent, -RANGE), RANGE))


@triton.jit
def middle(i: tl.tensor, level: tl.tensor) -> tl.tensor:
    """The last token in the first half of the block that holds token i."""
    return (i & -(2 << level)) + (1 << level) - 1


@triton.jit
def served(i: tl.tensor, j: tl.tensor, level: tl.tensor, last: tl.tensor) -> tl.tensor:
    """Whether this level's product is the one that counts for a later token i and an earlier token j."""
    return _between(j, i & -(2 << level), tl.where(last, i, i & -(1 << level)))


@triton.jit
def _between(x: tl.tensor, first: tl.tensor, end: tl.tensor) -> tl.tensor:
    """`first <= x < end`, with one comparison."""
    return (x - first).to(tl.uint32) < (end - first).to(tl.uint32)
