"""FP8's operations in plain PyTorch. They round as the kernels do; only the order and width of sums differ."""

from collections.abc import Sequence
from itertools import pairwise

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from yunmo_megatron.fp8.operands import BLOCK, LOWEST_EXPONENT, Operand, Quantized, padded, scales_shape
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Gathered, Matrices, Normalized, Request, Source, Swiglu


def quantize(source: Source, request: Request) -> Quantized:
    """The source's values, padded, in FP8. Each scale is the smallest allowed one under which nothing overflows."""
    values, form = _values(source, request.rows), request.format
    peak = None
    if request.granularity == "tensor":
        peak = values.abs().max().nan_to_num(torch.inf, torch.inf).view(1, 1)
        if request.group is not None:
            dist.all_reduce(peak, dist.ReduceOp.MAX, request.group)
        exponent = _exponent(peak, form.top, form.step)[0]
        request.tally[2:] += torch.cat([exponent > request.guess, exponent != request.guess])
        request.guess.copy_(exponent)
    plain = _round(values, peak, request, counted=True) if request.plain else None
    return Quantized(plain, _round(values.T, peak, request, counted=False) if request.transposed else None)


def dequantize(operand: Operand) -> Tensor:
    """Its values, in fp32."""
    data, scales, granularity = operand
    if granularity == "vector":
        scales = scales.T.repeat_interleave(BLOCK, 1)
    elif granularity == "square":
        scales = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:, : data.shape[1]]
    return data.float() * scales


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    """For `x` of `[rows, width]`: one over each row's root mean square, in fp32."""
    return (x.float().square().mean(1) + eps).rsqrt()


def norm_gradients(dout: Tensor, dresidual: Tensor, x: Tensor, weight: Tensor, rstd: Tensor) -> tuple[Tensor, Tensor]:
    """RMSNorm's gradients: of `x`, with `dresidual` added, and of `weight`. `rstd` is from `inverse_rms`."""
    rstd = rstd.view(*x.shape[:-1], 1)
    unit, dunit = x.float() * rstd, dout.float() * weight.float()
    dx = rstd * (dunit - unit * (dunit * unit).mean(-1, keepdim=True)) + dresidual
    return dx.to(x.dtype), (dout * unit).flatten(0, -2).sum(0).to(weight.dtype)


def sum_rows(routed: Tensor, sources: Tensor, rows: int) -> Tensor:
    """`[rows, width]`, in which each row of `routed` is added to its source. Unused rows may be missing or anything."""
    total = routed.new_zeros(rows + 1, routed.shape[1], dtype=torch.float32)
    return total.index_add_(0, sources[: len(routed)], routed.float())[:rows].to(routed.dtype, copy=True)


def transpose(data: Tensor) -> Tensor:
    return data.T.contiguous()


def product(left: Operand, right: Operand, dtype: torch.dtype, *, fast: bool) -> Tensor:
    """`left @ right.T`. With `fast`, a GPU may keep the whole sum in its tensor cores, which hold fewer bits."""
    return (dequantize(left) @ dequantize(right).T).to(dtype)


def grouped_product(
    left: Operand, right: Operand, rows: Rows, dtype: torch.dtype, *, stacked: bool, trim_to: int | None
) -> Tensor:
    """Each group of rows of `left`, times the transpose of that group's own matrix.

    Args:
        right: The groups' matrices: one below the other if `stacked`, else side by side.
        trim_to: If given, the result has only the real rows, and this many columns.
    """
    values, matrices = dequantize(left), dequantize(right).chunk(rows.groups, 0 if stacked else 1)
    out = values.new_zeros(rows.padded, len(matrices[0]))
    for span, matrix in zip(_spans(rows), matrices, strict=True):
        out[span] = values[span] @ matrix.T
    return (out if trim_to is None else out[rows.is_real(out.device), :trim_to]).to(dtype)


def add_grouped_products(totals: Sequence[Tensor], left: Operand, right: Operand, rows: Rows, parts: int) -> None:
    """Add to each group's fp32 total `left @ right.T`, summed over that group's columns alone.

    Args:
        rows: How the columns of both operands are grouped.
        parts: The number of equal parts of a total's rows, each of which is padded in `left`.
    """
    outer, inner = dequantize(left), dequantize(right)
    for span, total in zip(_spans(rows), totals, strict=True):
        total += Rows.equal(parts, len(total) // parts, total.device).trim(
            outer[:, span] @ inner[:, span].T, total.shape[1]
        )


def _spans(rows: Rows) -> list[slice]:
    assert rows.edges is not None
    return [slice(start, stop) for start, stop in pairwise((rows.edges * BLOCK).tolist())]


def _values(source: Source, rows: Rows) -> Tensor:
    if isinstance(source, Matrices):
        return torch.cat([_pad(part, rows) for part in source.parts], dim=1)
    if isinstance(source, Gathered):
        return _pad(source.matrix[source.sources[: int(rows.is_real(source.matrix.device).sum())]], rows)
    if isinstance(source, Normalized):
        return _pad(source.x.float() * source.inverse_rms[:, None] * source.weight.float(), rows)
    gate, up = source.gate_up.float().chunk(2, dim=1)
    sigmoid = gate.sigmoid()
    factors = 1.0 if source.factors is None else _pad(source.factors[:, None], rows)[:, :1]
    if isinstance(source, Swiglu):
        return gate * sigmoid * up * factors
    dgated = source.dactivation.float() * sigmoid
    if source.dfactors is not None:
        dfactors = (dgated * gate * up).sum(1)[rows.is_real(gate.device)]
        source.dfactors.copy_(F.pad(dfactors, (0, rows.count - len(dfactors))))
    dgated = dgated * factors
    return torch.cat([dgated * up * (1 + gate * (1 - sigmoid)), dgated * gate], dim=1)


def _pad(matrix: Tensor, rows: Rows) -> Tensor:
    out = matrix.new_zeros(rows.padded, padded(matrix.shape[1]), dtype=torch.float32)
    real = rows.is_real(matrix.device)
    out[real, : matrix.shape[1]] = matrix[: int(real.sum())].float()
    return out


def _exponent(peaks: Tensor, top: int, step: int) -> Tensor:
    """The lowest multiple e of `step` for which `peaks / 2^e` is at most 1.75 * 2^top."""
    limits = torch.finfo(torch.float32)
    fraction, exponent = torch.frexp(peaks.nan_to_num(limits.max).clamp(limits.tiny, limits.max))
    needed = (exponent - 1 - top + (fraction > 0.875)).clamp(min=LOWEST_EXPONENT)
    return (needed + step - 1) // step * step


def _round(values: Tensor, peak: Tensor | None, request: Request, *, counted: bool) -> Operand:
    form, granularity, (rows, depth) = request.format, request.granularity, values.shape
    height, width = {"tensor": (rows, depth), "vector": (1, BLOCK), "square": (BLOCK, BLOCK)}[granularity]
    blocks = values.reshape(rows // height, height, depth // width, width)
    peaks = blocks.abs().amax((1, 3)) if peak is None else peak
    exponents = _exponent(peaks, form.top, 1 if peak is None else form.step)
    powers = ((exponents + 127) << 23).view(torch.float32)
    data = (blocks / powers[:, None, :, None]).reshape(rows, depth).to(form.dtype).contiguous()
    if counted:
        nonzero = values != 0
        request.tally[:2] += torch.stack([(nonzero & (data.float() == 0)).sum(), nonzero.sum()])
    scales = powers.where(peaks.isfinite(), torch.nan)
    if granularity == "square":
        scales = F.pad(scales, (0, scales_shape(rows, depth, granularity)[1] - scales.shape[1]))
    else:
        scales = scales.T if granularity == "vector" else scales[0]
    return Operand(data, scales.contiguous(), granularity)
