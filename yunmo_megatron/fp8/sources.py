"""What can be quantized: tensors as they are, or values that are computed on the way and never stored wide."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor
from torch.distributed import ProcessGroup

from yunmo_megatron.fp8.operands import Format, Granularity
from yunmo_megatron.fp8.rows import Rows


class Matrices(NamedTuple):
    """Matrices side by side, each padded to whole blocks."""

    parts: Sequence[Tensor]
    """Each `[real rows, width]`."""


class Gathered(NamedTuple):
    """`matrix[sources]`."""

    matrix: Tensor
    sources: Tensor
    """int32 `[real rows]`. Any entries after the last group's end are not read."""


class Normalized(NamedTuple):
    """RMSNorm's output, `x * inverse_rms * weight`."""

    x: Tensor
    """`[real rows, width]`, contiguous."""
    inverse_rms: Tensor
    """`[real rows]`, in fp32."""
    weight: Tensor


class Swiglu(NamedTuple):
    """`silu(gate) * up * factors`."""

    gate_up: Tensor
    """`[padded rows, 2 * padded width]`, contiguous: all of gate, then all of up."""
    factors: Tensor | None
    """`[real rows]`: the router's weight of each token."""


class SwigluGradient(NamedTuple):
    """The gradient of `Swiglu.gate_up`."""

    gate_up: Tensor
    factors: Tensor | None
    dactivation: Tensor
    """`[padded rows, padded width]`, contiguous."""
    dfactors: Tensor | None
    """`[real rows]`, in fp32. It is overwritten with the gradient of `factors`."""


Source = Matrices | Gathered | Normalized | Swiglu | SwigluGradient


@dataclass(kw_only=True, slots=True)
class Request:
    """How a source is to be quantized."""

    rows: Rows
    format: Format
    granularity: Granularity
    plain: bool
    transposed: bool
    guess: Tensor
    """int32 `[1]`: the likely exponent of a whole tensor's scale, which is replaced by the true one. It never changes
    the result: a GPU quantizes with it while it finds the maximum, and quantizes again if it was wrong."""
    tally: Tensor
    """int64 `[4]`, which is added to: values that became zero, out of how many others than zero; tensors that would
    have overflowed under the guess; tensors whose guess was wrong. A GPU counts the values of a sample of tiles."""
    group: ProcessGroup | None = None
    """Ranks that hold the other rows of this tensor, and so must choose the same scale."""
