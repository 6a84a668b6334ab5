"""A matrix product with an epilogue: each tile goes through a function of the caller's before it reaches memory.

Each program takes tiles of 128 x 256 in turn. Eight warps multiply, and leave the tile in shared memory, rounded to
bf16 as a separate product would be. Four more warps run the epilogue on it, while the eight multiply the next tile.
"""

from typing import NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from yunmo_megatron.hopper.compat import sync_warps, tma_load
from yunmo_megatron.hopper.shared import await_room, await_use, barriers, buffers, packed, tiles_of

TILE_ROWS, TILE_COLUMNS, STRIP_ROWS = gl.constexpr(128), gl.constexpr(256), gl.constexpr(16)
STRIPS = gl.constexpr(TILE_ROWS.value // STRIP_ROWS.value)
STRIP = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
"""The layout of `[STRIP_ROWS, 128]`, the piece of a tile that an epilogue holds in registers at one time."""
_DEPTH, _STAGES = gl.constexpr(64), gl.constexpr(3)
"""How much of the inner dimension one load brings, and the number of buffers for such loads."""
_BAND = gl.constexpr(16)
"""Rows of tiles that are visited together, so that neighbouring programs share operands in L2."""
ONCE = gl.constexpr("evict_first")
"""The eviction policy for what an epilogue reads and writes, which would otherwise push the operands out of L2."""
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 256, 16]))


def product(
    left: Tensor,
    right: Tensor,
    finish: triton.JITFunction,
    arguments: tuple[Tensor | gl.constexpr, ...],
    *,
    only_if: Tensor | None = None,
) -> None:
    """Compute `left @ right` tile by tile, and leave it to the epilogue `finish` to store what it wants of each.

    Args:
        left: `[rows, depth]`, with a depth that is a multiple of 8.
        right: `[depth, columns]`, transposed or not. Or `[2, depth, columns]`, transposed: two matrices, each of
            which gives one half of every tile.
        finish: A Gluon function, called as `finish(halves, row, tile_column, rows, *arguments)`. `halves` is the tile
            in shared memory as `[2, 128, 128]`, with zeros beyond the edges; `row` is its first row, of `rows`;
            `tile_column` counts tiles.
        arguments: Passed on to `finish`; a tensor arrives as a pointer.
        only_if: A flag on the device. Where it is false, nothing is done.
    """
    rows, depth = left.shape
    if right.dim() == 3:
        tiles, across = tiles_of(packed(right.mT), [2, 128, _DEPTH.value]), triton.cdiv(right.shape[2], 128)
    else:
        stored, shape = (right, [_DEPTH.value, 256]) if right.is_contiguous() else (right.T, [256, _DEPTH.value])
        tiles, across = tiles_of(packed(stored), shape), triton.cdiv(right.shape[1], 256)
    down = triton.cdiv(rows, TILE_ROWS.value)
    programs = min(down * across, torch.cuda.get_device_properties(left.device).multi_processor_count)
    operands = tiles_of(packed(left), [128, _DEPTH.value]), tiles
    with torch.cuda.device(left.device):
        _product[(programs,)](
            *operands, only_if, rows, down, across, depth, finish, arguments, num_warps=8, maxnreg=168
        )


@gluon.jit
def strip(halves: gl.shared_memory_descriptor, HALF: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    """Load strip `INDEX` of one half of a tile into registers."""
    return halves.index(HALF).slice(INDEX * STRIP_ROWS, STRIP_ROWS).load(STRIP)


@gluon.jit
def strip_indices() -> tuple[gl.tensor, gl.tensor]:
    """Each element's row and column within a strip."""
    rows = gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, STRIP))
    return rows[:, None], gl.arange(0, 128, gl.SliceLayout(0, STRIP))[None, :]


class _Operands(NamedTuple):
    """The two matrices, and their ring of buffers in shared memory."""

    left: tma.tensor_descriptor
    right: tma.tensor_descriptor
    left_stages: gl.shared_memory_descriptor
    right_stages: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    """For each stage: the copy engine has filled it."""
    depth: gl.tensor


@gluon.jit(do_not_specialize=["rows", "down", "across", "depth"])
def _product(
    left: tma.tensor_descriptor, right: tma.tensor_descriptor, only_if: gl.base_value, rows: gl.tensor, down: gl.tensor,
    across: gl.tensor, depth: gl.tensor, FINISH: gl.constexpr, arguments: gl.tuple,
) -> None:  # fmt: skip
    """The result has `down` x `across` tiles. The barriers `filled` and `emptied` pass `halves` back and forth."""
    if only_if is not None:
        if not gl.load(only_if):
            return
    operands = _Operands(left, right, buffers(left, _STAGES), buffers(right, _STAGES), barriers(_STAGES, 1), depth)
    halves = gl.allocate_shared_memory(left.dtype, [2, 128, 128], left.layout)
    filled, emptied = barriers(1, 1), barriers(1, 1)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (operands, halves, filled, emptied, down, across)),
            (_run_epilogue, (FINISH, arguments, halves, filled, emptied, rows, down, across)),
        ],
        [4],
        [168],
    )


@gluon.jit
def _tile_corner(tile: gl.tensor, down: gl.tensor, across: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The first row of the tile with this number, and its column in tiles."""
    first, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = gl.minimum(down - first, _BAND)
    return (first + within % height) * TILE_ROWS, within // height


@gluon.jit
def _load_operands(
    operands: _Operands, cursor: gl.tuple, use: gl.tensor, down: gl.tensor, across: gl.tensor
) -> gl.tuple:
    """Start the loads at `cursor`, and return the next cursor. It runs ahead of the products, across tiles too."""
    tile, row, column, start = cursor
    stage, wanted = use % _STAGES, tile < down * across
    loaded, right = operands.loaded.index(stage), operands.right
    mbarrier.expect(loaded, (TILE_ROWS + TILE_COLUMNS) * _DEPTH * 2, wanted)
    tma_load(operands.left, [row, start], loaded, operands.left_stages.index(stage), wanted)
    if len(right.block_shape) == 3:
        corner = [0, column * 128, start]
    elif right.block_shape[0] == TILE_COLUMNS:
        corner = [column * TILE_COLUMNS, start]
    else:
        corner = [start, column * TILE_COLUMNS]
    tma_load(right, corner, loaded, operands.right_stages.index(stage), wanted)
    start += _DEPTH
    if start >= operands.depth:
        tile += gl.num_programs(0)
        row, column = _tile_corner(gl.minimum(tile, down * across - 1), down, across)
        start = 0
    return tile, row, column, start


@gluon.jit
def _round_in_pairs(x: gl.tensor) -> gl.tensor:
    """`x.to(bfloat16)`. Triton 3.8 may convert one number at a time, and `ptxas` then serializes the products."""
    return gl.inline_asm_elementwise("cvt.rn.bf16x2.f32 $0, $2, $1;", "=r,r,r", [x], gl.bfloat16, True, 2)


@gluon.jit
def _multiply(
    operands: _Operands, halves: gl.shared_memory_descriptor, filled: gl.shared_memory_descriptor,
    emptied: gl.shared_memory_descriptor, down: gl.tensor, across: gl.tensor,
) -> None:  # fmt: skip
    """The eight warps that load and multiply."""
    row, column = _tile_corner(gl.program_id(0), down, across)
    cursor = gl.program_id(0), row, column, gl.to_tensor(0)
    for stage in range(_STAGES):
        cursor = _load_operands(operands, cursor, stage, down, across)
    use, done = 0, 0
    for _ in range(gl.program_id(0), down * across, gl.num_programs(0)):
        sums = gl.zeros((TILE_ROWS, TILE_COLUMNS), gl.float32, _SUMS)
        for start in range(0, operands.depth, _DEPTH):
            await_use(operands.loaded, use)
            right = operands.right_stages.index(use % _STAGES)
            if len(right.shape) == 3:
                right = right.reshape((TILE_COLUMNS, _DEPTH))
            if right.shape[0] == TILE_COLUMNS:
                right = right.permute((1, 0))
            left = operands.left_stages.index(use % _STAGES)
            sums = warpgroup_mma_wait(1, deps=[warpgroup_mma(left, right, sums, use_acc=start > 0, is_async=True)])
            if start > 0:
                sync_warps()  # all warps have read the previous stage
                cursor = _load_operands(operands, cursor, use - 1, down, across)
            use += 1
        tile = _round_in_pairs(warpgroup_mma_wait(0, deps=[sums]))
        sync_warps()
        cursor = _load_operands(operands, cursor, use - 1, down, across)
        first, second = tile.reshape(TILE_ROWS, 2, 128).permute(0, 2, 1).split()
        await_room(emptied, done)
        halves.index(0).store(first)
        halves.index(1).store(second)
        sync_warps()
        mbarrier.arrive(filled.index(0))
        done += 1


@gluon.jit
def _run_epilogue(
    FINISH: gl.constexpr, arguments: gl.tuple, halves: gl.shared_memory_descriptor,
    filled: gl.shared_memory_descriptor, emptied: gl.shared_memory_descriptor, rows: gl.tensor, down: gl.tensor,
    across: gl.tensor,
) -> None:  # fmt: skip
    """The four warps that run the epilogue."""
    done = 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row, column = _tile_corner(tile, down, across)
        await_use(filled, done)
        FINISH(halves, row, column, rows, *arguments)
        sync_warps()
        mbarrier.arrive(emptied.index(0))
        done += 1
