"""A matrix product whose tiles go through a function of the caller's before they reach memory.

Each program takes tiles of 128 x 256 in turn. Eight warps multiply, and leave the tile in shared memory, rounded to
bf16 as a separate product would be. Four more warps finish it, while the eight are at the next one.
"""

from typing import Any, NamedTuple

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

from yunmo_megatron.hopper.shared import await_room, await_use, barriers, buffers, packed, tiles_of

TILE_ROWS, TILE_COLUMNS, STRIP_ROWS = gl.constexpr(128), gl.constexpr(256), gl.constexpr(16)
STRIPS = gl.constexpr(TILE_ROWS.value // STRIP_ROWS.value)
STRIP = gl.constexpr(gl.BlockedLayout([1, 8], [2, 16], [4, 1], [1, 0]))
"""The layout of `[STRIP_ROWS, 128]`, the piece of a tile that is finished at one time."""
_DEPTH, _STAGES = gl.constexpr(64), gl.constexpr(3)
_BAND = gl.constexpr(16)
"""Rows of tiles that are visited together, so that neighbouring programs share operands in L2."""
ONCE = gl.constexpr("evict_first")
"""For what a finishing function reads and writes, which would push the operands out of L2."""
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 256, 16]))


def product(
    left: Tensor, right: Tensor, finish: Any, arguments: tuple[Any, ...], *, only_if: Tensor | None = None
) -> None:
    """Run the Gluon function `finish(halves, row, tile_column, rows, *arguments)` on each tile of `left @ right`.

    `halves` is the tile as `[2, 128, 128]`, with zeros beyond the edges; `row` is its first row, of `rows`.

    Args:
        left: `[rows, depth]`, with a depth that is a multiple of 8.
        right: `[depth, columns]`, transposed or not. Or `[2, depth, columns]`, transposed: two matrices, each of
            which gives one half of every tile.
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
def strip(halves: gl.base_value, HALF: gl.constexpr, INDEX: gl.constexpr) -> gl.tensor:
    return halves.index(HALF).slice(INDEX * STRIP_ROWS, STRIP_ROWS).load(STRIP)


@gluon.jit
def strip_indices() -> tuple[gl.tensor, gl.tensor]:
    """Each element's row and column within a strip."""
    rows = gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, STRIP))
    return rows[:, None], gl.arange(0, 128, gl.SliceLayout(0, STRIP))[None, :]


class _Operands(NamedTuple):
    left: Any
    right: Any
    left_stages: Any
    right_stages: Any
    loaded: Any
    depth: Any


@gluon.jit(do_not_specialize=["rows", "down", "across", "depth"])
def _product(
    left: gl.base_value, right: gl.base_value, only_if: gl.base_value, rows: gl.tensor, down: gl.tensor,
    across: gl.tensor, depth: gl.tensor, FINISH: gl.constexpr, arguments: gl.base_value,
) -> None:  # fmt: skip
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
            (_finish, (FINISH, arguments, halves, filled, emptied, rows, down, across)),
        ],
        [4],
        [168],
    )


@gluon.jit
def _place(tile: gl.tensor, down: gl.tensor, across: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    first, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = gl.minimum(down - first, _BAND)
    return (first + within % height) * TILE_ROWS, within // height


@gluon.jit
def _fetch(operands: gl.base_value, cursor: gl.base_value, use: gl.tensor, down: gl.tensor, across: gl.tensor) -> Any:
    """Start the loads at `cursor`, which runs ahead of the products, into the next tile too; and move it on."""
    tile, row, column, start = cursor
    stage, wanted = use % _STAGES, tile < down * across
    loaded, right = operands.loaded.index(stage), operands.right
    mbarrier.expect(loaded, (TILE_ROWS + TILE_COLUMNS) * _DEPTH * 2, wanted)
    tma.async_copy_global_to_shared(operands.left, [row, start], loaded, operands.left_stages.index(stage), wanted)
    if len(right.block_shape) == 3:
        corner = [0, column * 128, start]
    elif right.block_shape[0] == TILE_COLUMNS:
        corner = [column * TILE_COLUMNS, start]
    else:
        corner = [start, column * TILE_COLUMNS]
    tma.async_copy_global_to_shared(right, corner, loaded, operands.right_stages.index(stage), wanted)
    start += _DEPTH
    if start >= operands.depth:
        tile += gl.num_programs(0)
        row, column = _place(gl.minimum(tile, down * across - 1), down, across)
        start = 0
    return tile, row, column, start


@gluon.jit
def _multiply(
    operands: gl.base_value, halves: gl.base_value, filled: gl.base_value, emptied: gl.base_value, down: gl.tensor,
    across: gl.tensor,
) -> None:  # fmt: skip
    row, column = _place(gl.program_id(0), down, across)
    cursor = gl.program_id(0), row, column, gl.to_tensor(0)
    for stage in range(_STAGES):
        cursor = _fetch(operands, cursor, stage, down, across)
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
                gl.thread_barrier()  # all warps are through with the stage before
                cursor = _fetch(operands, cursor, use - 1, down, across)
            use += 1
        tile = warpgroup_mma_wait(0, deps=[sums]).to(halves.dtype)
        gl.thread_barrier()
        cursor = _fetch(operands, cursor, use - 1, down, across)
        first, second = tile.reshape(TILE_ROWS, 2, 128).permute(0, 2, 1).split()
        await_room(emptied, done)
        halves.index(0).store(first)
        halves.index(1).store(second)
        gl.thread_barrier()
        mbarrier.arrive(filled.index(0))
        done += 1


@gluon.jit
def _finish(
    FINISH: gl.constexpr, arguments: gl.base_value, halves: gl.base_value, filled: gl.base_value,
    emptied: gl.base_value, rows: gl.tensor, down: gl.tensor, across: gl.tensor,
) -> None:  # fmt: skip
    done = 0
    for tile in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row, column = _place(tile, down, across)
        await_use(filled, done)
        FINISH(halves, row, column, rows, *arguments)
        gl.thread_barrier()
        mbarrier.arrive(emptied.index(0))
        done += 1
