"""FP8's operations on a GPU: cuBLAS for single products, and our kernels for the rest. `reference` documents each."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
import triton
from torch import Tensor
from triton.tools.tensor_descriptor import TensorDescriptor

from yunmo_megatron.fp8 import grouped_kernels, quantize_kernels
from yunmo_megatron.fp8.operands import BLOCK, Granularity, Operand, Quantized, padded, scales_shape
from yunmo_megatron.fp8.rows import Rows
from yunmo_megatron.fp8.sources import Gathered, Matrices, Normalized, Request, Source, Swiglu, SwigluGradient
from yunmo_megatron.fused.experts import offsets_of
from yunmo_megatron.fused.norm import norm_gradients as norm_gradients
from yunmo_megatron.fused.rows import sum_rows as sum_rows
from yunmo_megatron.hopper.launching import current_stream, form_of, launch, run


class Tile(NamedTuple):
    rows: int
    columns: int
    warps: int


class GroupedTile(NamedTuple):
    columns: int
    warps: int
    stages: int
    flatten: bool = False
    """Whether one tile's loads begin before the tile before it has ended."""


# `python -m benchmarks.fp8_kernels --only tiles` times other choices. Block scales need tiles of one block.
TILES: dict[tuple[type, bool], Tile] = {
    **{(kind, False): Tile(64, 64, 4) for kind in (Matrices, Gathered, Normalized, Swiglu, SwigluGradient)},
    **{(kind, True): Tile(BLOCK, BLOCK, 16) for kind in (Matrices, Gathered, Normalized, Swiglu, SwigluGradient)},
}
"""By the kind of source, and whether it gets block scales."""
GROUPED_TILES = {False: GroupedTile(256, 8, 3, flatten=True), True: GroupedTile(BLOCK, 8, 4)}
_SPAN = 32
"""The blocks of tokens that tensor cores sum in their own precision for an expert's weight gradient."""
_SECOND_PASS_PROGRAMS = 528
_spare_states: dict[tuple[torch.device, int], list[Tensor]] = defaultdict(list)
_SCALING = {
    "tensor": F.ScalingType.TensorWise,
    "vector": F.ScalingType.BlockWise1x128,
    "square": F.ScalingType.BlockWise128x128,
}


def quantize(source: Source, request: Request) -> Quantized:
    rows, form, granularity, guess = request.rows, request.format, request.granularity, request.guess
    tile, device = TILES[type(source), granularity != "tensor"], guess.device
    produce, launches, shares = _producer(source, tile)
    height, width = rows.padded, sum([columns for _, columns in launches]) * (1 + isinstance(source, SwigluGradient))
    scale = guess.new_empty(1, dtype=torch.float32) if granularity == "tensor" else None
    state = None if scale is None else _zero_state(device)
    plain = _allocate(height, width, scale, request) if request.plain else None
    transposed = _allocate(width, height, scale, request) if request.transposed else None
    data, scales, _ = plain or (None, None, None)
    data_t, scales_t, _ = transposed or (None, None, None)
    # What is allocated here is always aligned, so these determine the form of all but the source.
    common = device, produce.__name__, tile, form, granularity, request.plain, request.transposed, height, width
    second_passes, first_column, size = [], 0, tile[:2]
    for arguments, columns in launches:
        across = columns // tile.columns
        tiles, call = height // tile.rows * across, (common, form_of((*arguments, rows.blocks)), first_column)
        place = rows.blocks, rows.count, height, width, first_column, across, state, guess
        first = produce, arguments, data, scales, data_t, scales_t, *place, granularity, form.top, *size
        launch(quantize_kernels.first_pass, call, (tiles, 1, 1), *first, num_warps=tile.warps)
        second = produce, arguments, data, scale, data_t, *place, request.tally, form.top, form.step, *size
        second_passes.append((call, (min(tiles, _SECOND_PASS_PROGRAMS), 1, 1), second))
        first_column += columns
    if state is not None and request.group is not None:
        dist.all_reduce(state[:1], dist.ReduceOp.MAX, request.group)
    for call, grid, second in second_passes:
        launch(quantize_kernels.second_pass, call, grid, *second, num_warps=tile.warps)
    if isinstance(source, SwigluGradient) and shares is not None:
        torch.sum(shares[:, : rows.count], 0, out=source.dfactors)
    return Quantized(plain, transposed)


def _zero_state(device: torch.device) -> Tensor:
    """Two zeros for the kernels on the current stream. Filling many at once saves a launch for each tensor."""
    if device.type != "cuda" or torch.cuda.is_current_stream_capturing():  # each replay of a graph must fill anew
        return torch.zeros(2, dtype=torch.int32, device=device)
    spare = _spare_states[device, current_stream(device)]
    if not spare:
        with torch.inference_mode(False):
            spare += torch.zeros(256, 4, dtype=torch.int32, device=device)[:, :2].unbind()  # each on 16 bytes
    return spare.pop()


def _producer(source: Source, tile: Tile) -> tuple[Any, list[tuple[tuple[object, ...], int]], Tensor | None]:
    """The function that makes tiles; each launch's arguments for it and padded columns; and where sums are left."""
    if isinstance(source, Matrices):
        parts = [part if part.stride(1) == 1 else part.contiguous() for part in source.parts]
        return quantize_kernels.load_matrix, [((x, x.stride(0), x.shape[1]), padded(x.shape[1])) for x in parts], None
    if isinstance(source, Gathered):
        arguments: tuple[object, ...] = source.matrix.contiguous(), source.matrix.shape[1], source.sources
        return quantize_kernels.gather, [(arguments, padded(source.matrix.shape[1]))], None
    if isinstance(source, Normalized):
        arguments = source.x, source.x.shape[1], source.inverse_rms, source.weight
        return quantize_kernels.normalize, [(arguments, padded(source.x.shape[1]))], None
    width, shares = source.gate_up.shape[1] // 2, None
    factors = () if source.factors is None else (source.factors.contiguous(),)
    if isinstance(source, Swiglu):
        return quantize_kernels.swiglu, [((source.gate_up, width, *factors), width)], None
    arguments = source.gate_up, width, source.dactivation
    if factors:
        rows = max(len(source.gate_up), len(factors[0]))  # a factor that no group has gets zero
        shares = source.gate_up.new_zeros(width // tile.columns, rows, dtype=torch.float32)
        arguments += (*factors, shares, shares.shape[1])
    return quantize_kernels.swiglu_gradient, [(arguments, width)], shares


def _allocate(rows: int, depth: int, scale: Tensor | None, request: Request) -> Operand:
    granularity: Granularity = request.granularity
    if scale is None:
        make = request.tally.new_zeros if granularity == "square" else request.tally.new_empty
        scale = make(scales_shape(rows, depth, granularity), dtype=torch.float32)
    return Operand(request.tally.new_empty(rows, depth, dtype=request.format.dtype), scale, granularity)


def inverse_rms(x: Tensor, eps: float) -> Tensor:
    rows, width = x.shape
    out, block = x.new_empty(rows, dtype=torch.float32), 1 << (width - 1).bit_length()
    run(quantize_kernels.inverse_rms, rows, x, out, width, eps, block, num_warps=min(16, max(1, block // 1024)))
    return out


def transpose(data: Tensor) -> Tensor:
    out = data.new_empty(data.shape[::-1])
    quantize_kernels.transpose[(data.numel() // BLOCK**2,)](data, out, *data.shape, num_warps=8)
    return out


def product(left: Operand, right: Operand, dtype: torch.dtype, *, fast: bool) -> Tensor:
    whole = left.granularity == "tensor"
    return F.scaled_mm(
        left.data,
        right.data.T,
        left.scales if whole else left.scales.T,
        _SCALING[left.granularity],
        right.scales if whole else right.scales.T,
        _SCALING[right.granularity],
        output_dtype=dtype,
        use_fast_accum=fast and whole,
    )


def grouped_product(
    left: Operand, right: Operand, rows: Rows, dtype: torch.dtype, *, stacked: bool, trim_to: int | None
) -> Tensor:
    blockwise, depth = left.granularity != "tensor", left.data.shape[1]
    tile, length = GROUPED_TILES[blockwise], len(right.data) // (rows.groups if stacked else 1)
    out = left.data.new_empty((rows.padded, length) if trim_to is None else (rows.count, trim_to), dtype=dtype)
    tiles, programs = rows.padded // BLOCK * triton.cdiv(out.shape[1], tile.columns), _multiprocessors(out.device)
    grouped_kernels.grouped_product[(min(tiles, programs),)](
        *(*_descriptors(left, right, tile), left.scales, right.scales, out, rows.blocks, tiles, rows.padded),
        *(out.shape[1], depth, *((length, 0) if stacked else (0, depth)), right.scales.shape[1] if blockwise else 0),
        *(trim_to is not None, tile.columns, programs, tile.flatten and dtype.itemsize == 2),  # fp32 has no room
        num_warps=tile.warps,
        num_stages=tile.stages,
    )
    return out


def add_grouped_products(totals: Sequence[Tensor], left: Operand, right: Operand, rows: Rows, parts: int) -> None:
    blockwise, (length, width) = left.granularity != "tensor", totals[0].shape
    tile, (offsets, aligned) = GROUPED_TILES[blockwise], offsets_of(totals)
    grouped_kernels.add_grouped_products[len(left.data) // BLOCK * triton.cdiv(width, tile.columns), len(totals)](
        *(*_descriptors(left, right, tile), left.scales, right.scales, totals[0], offsets, rows.edges),
        *(parts, length // parts, width, blockwise, aligned, tile.columns, 1 << 20 if blockwise else _SPAN),
        num_warps=tile.warps,
        num_stages=tile.stages,
    )


def _descriptors(left: Operand, right: Operand, tile: GroupedTile) -> tuple[TensorDescriptor, TensorDescriptor]:
    describe = TensorDescriptor.from_tensor
    return describe(left.data, [BLOCK, BLOCK]), describe(right.data, [tile.columns, BLOCK])


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count
