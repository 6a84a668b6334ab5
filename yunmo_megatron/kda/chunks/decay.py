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
_RANGE = tl.constexpr(60.0)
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
    """The log decay for `raw`, `[tokens, channels]`, and its derivative. `GATE` is "softplus", "bounded" or None."""
    z = raw.to(tl.float32)
    if GATE is None:
        g, slope = z, tl.full(z.shape, 1.0, tl.float32)
    elif GATE == "softplus":
        z += bias[None, :]
        t = tl.exp2(-_LOG2_E * tl.abs(z))
        # log(1 + t) within 2e-6 of its own size, however small t is.
        tail = -0.23543682 + t * (0.1497214 + t * (-0.066695065 + t * 0.01420518))
        g = -rate * (tl.maximum(z, 0.0) + t * (1.0 + t * (-0.49989551 + t * (0.33124881 + t * tail))))
        slope = -rate * tl.where(z > 0, 1.0, t) * _inverse(1.0 + t)
    else:
        z = rate * (z + bias[None, :])
        t = tl.exp2(-_LOG2_E * tl.abs(z))
        larger = _inverse(1.0 + t)
        g, slope = bound * tl.where(z > 0, 1.0, t) * larger, bound * rate * t * larger * larger
    return tl.where(g < _FLOOR, _FLOOR, g), slope  # a NaN stays one


@triton.jit
def summable(g: tl.tensor) -> tl.tensor:
    """The log decay in the form that `since` takes."""
    return (g * (_LOG2_E * _SHIFT)).to(tl.float16)


@triton.jit
def since(token: tl.tensor, g: tl.tensor) -> tl.tensor:
    """`G_i - G_token` to the base 2, for each token i; `token` is one index, or one for each i, `[CHUNK, 1]`.

    Only the terms between the two tokens are summed, so a strong decay elsewhere in the chunk costs no precision.
    """
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    signs = tl.where(j <= i, 1 / _SHIFT, 0.0) - tl.where(j <= token, 1 / _SHIFT, 0.0)
    return tl.dot(signs.to(tl.float16), g)


@triton.jit
def factors(level: tl.tensor, g: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """Each token's factor as the later and as the earlier of a pair; the pairs served; and the next level, or -1."""
    i, j = tl.arange(0, CHUNK)[:, None], tl.arange(0, CHUNK)[None, :]
    half = 1 << level
    exponent = since((i & -(2 * half)) + half - 1, g)
    last = tl.max(tl.abs(exponent)) <= _RANGE
    served = (i > j) & ((i ^ j) < 2 * half) & ((i ^ j) >= tl.where(last, 1, half))
    later, earlier = tl.exp2(tl.minimum(exponent, _RANGE)), tl.exp2(tl.minimum(-exponent, _RANGE))
    return later, earlier, served, tl.where(last, -1, level - 1)


@triton.jit
def inverse_length(x: tl.tensor) -> tl.tensor:
    """What makes each row of `x` a unit vector, as FLA's L2 norm has it."""
    return tl.rsqrt(tl.sum(x * x, 1) + 1e-6)
