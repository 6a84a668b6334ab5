"""Cross-entropy inside the output layer's product, so that no pass over the logits is left.

The product writes exp(logit - shift), and each tile's row sums. Dividing by the total is left to the caller, who
scales each row anyway. The shift is the label's logit, so the total is exp(loss). If some logit exceeds its row's
shift by so much that sums could overflow, the GPU runs the product again, with that row's largest logit as its shift.
"""

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from yunmo_megatron.hopper.product import (
    ONCE,
    STRIP,
    STRIP_ROWS,
    STRIPS,
    TILE_COLUMNS,
    product,
    strip,
    strip_indices,
)
from yunmo_megatron.hopper.shared import LOG2_E

_HEADROOM = 40.0
"""The most that a logit may exceed its shift. exp overflows at 88; the rest is for the sum and its reciprocal."""


def softmax_in_product(
    hidden: Tensor, weight: Tensor, labels: Tensor, real_rows: int, out: Tensor
) -> tuple[Tensor, Tensor]:
    """Each token's loss, and the factor by which its row of `out` becomes `softmax - one_hot`.

    Both are `[tokens]` in fp32, and 0 for a negative label.

    Args:
        hidden: The output layer's input, `[tokens, width]`, where `width` is a multiple of 8.
        weight: The output layer's weight, `[vocabulary, width]`, where `vocabulary` is a multiple of 8.
        labels: `[tokens]`.
        real_rows: The rows of `weight` from this one on are padding, and get no probability.
        out: Contiguous `[tokens, vocabulary]`, which is overwritten.
    """
    counted, targets = labels >= 0, labels.clamp_min(0)
    with torch.autocast("cuda", enabled=False):
        label_logits = torch.bmm(hidden[:, None], weight[targets][:, :, None]).flatten().float()
    sums, peaks = (label_logits.new_empty(triton.cdiv(len(weight), TILE_COLUMNS.value), len(hidden)) for _ in range(2))

    def run(shifts: Tensor, only_if: Tensor) -> None:
        sizes = gl.constexpr(len(weight)), gl.constexpr(min(real_rows, len(weight)))
        product(hidden, weight.T, _exponentiate, (shifts, out, sums, peaks, *sizes), only_if=only_if)

    run(label_logits, hidden.new_ones((), dtype=torch.bool))
    largest = peaks.amax(0)
    too_far = largest - label_logits > _HEADROOM
    run(torch.where(too_far, largest, label_logits), too_far.any())
    totals, at_label = sums.sum(0), out.gather(1, targets[:, None])[:, 0].float()
    out.scatter_(1, targets[:, None], (at_label - totals).to(out.dtype)[:, None])
    # `at_label` is 1, unless the product rounded the label's logit the other way.
    losses = totals.log() - torch.where(too_far, label_logits - largest, at_label.log())
    return losses * counted, counted / totals


@gluon.jit
def _exponentiate(
    halves: gl.shared_memory_descriptor, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, shifts: gl.tensor,
    out: gl.tensor, sums: gl.tensor, peaks: gl.tensor, WIDTH: gl.constexpr, REAL: gl.constexpr,
) -> None:  # fmt: skip
    """The epilogue. `sums` and `peaks`, `[tile columns, rows]`, take each row's total and largest logit in the tile."""
    down, across = strip_indices()
    strip_rows = gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, STRIP))
    strip_shifts: gl.tuple = ()
    for index in gl.static_range(STRIPS):
        tokens = row + index * STRIP_ROWS + strip_rows
        strip_shifts += (gl.load(shifts + tokens, tokens < rows, other=0.0),)
    for index in gl.static_range(STRIPS):
        first, shift = row + index * STRIP_ROWS, strip_shifts[index][:, None]
        for half in gl.static_range(2):
            column = tile_column * TILE_COLUMNS + half * 128
            logits = strip(halves, half, index).to(gl.float32)
            if REAL % TILE_COLUMNS or REAL < WIDTH:
                logits = gl.where(across < REAL - column, logits, -float("inf"))
            powers = gl.exp2((logits - shift) * LOG2_E)
            inside = (down < rows - first) & (across < WIDTH - column)
            gl.store(
                out + (first.to(gl.int64) * WIDTH + column) + (down * WIDTH + across),
                powers.to(halves.dtype),
                inside,
                eviction_policy=ONCE,
            )
            if half == 0:
                total, peak = powers, logits
            else:
                total, peak = total + powers, gl.maximum(peak, logits)
        offsets = tile_column.to(gl.int64) * rows + first + strip_rows
        gl.store(sums + offsets, gl.sum(total, 1), first + strip_rows < rows)
        gl.store(peaks + offsets, gl.max(peak, 1), first + strip_rows < rows)
