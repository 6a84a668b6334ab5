"""A matrix product with an epilogue: each tile goes through a function of the caller's before it reaches memory.

Each program takes tiles of 128 x 256 in turn. Two warpgroups multiply, and leave the tile in shared memory, rounded to
bf16 as a separate product would be. A third runs the epilogue on it while they multiply the next.
In a grouped product each group of rows has a right matrix of its own, and the rows may be gathered as they are loaded.
"""

from typing import Literal, NamedTuple

import torch
import triton
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from yunmo_megatron.hopper.compat import gather_load, sync_warps, tma_load
from yunmo_megatron.hopper.groups import Groups, Matrices
from yunmo_megatron.hopper.instructions import narrow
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
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_GATHERED = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))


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
            *operands, (), only_if, rows, down, across, depth, finish, arguments, num_warps=4, maxnreg=168
        )


def grouped_product(
    left: Tensor,
    sources: Tensor | None,
    right: Matrices,
    form: Literal["plain", "transposed", "halves"],
    groups: Groups,
    finish: triton.JITFunction,
    arguments: tuple[Tensor | gl.constexpr | None, ...],
) -> None:
    """`product`, in which each group of rows meets its own matrix. The `rows` that `finish` gets is the group's end.

    Args:
        left: `[rows, depth]`, with a depth that is a multiple of 64.
        sources: int32 `[rows]`: take `left[sources]` in place of `left`, without making it.
        right: A matrix for each group.
        form: How each is stored: as `[depth, columns]`, as its transpose, or as two such transposes, one above the
            other, each of which gives one half of every tile.
        groups: The tiles of rows.
        finish: As for `product`. Rows of a tile beyond the group's end hold anything.
        arguments: As for `product`.
    """
    left, depth, (height, width) = packed(left), _DEPTH.value, right.shape
    block, across = {
        "plain": ([1, 1, depth, 256], -(-width // 256)),
        "transposed": ([1, 1, 256, depth], -(-height // 256)),
        "halves": ([1, 2, 128, depth], -(-height // 256)),
    }[form]
    tables = groups.used, groups.tiles, right.slots, *(() if sources is None else (sources, left))
    programs = min(len(groups.tiles) * across, torch.cuda.get_device_properties(left.device).multi_processor_count)
    with torch.cuda.device(left.device):
        _product[(programs,)](
            tiles_of(left, [128, depth]), right.tiles(block), tables, None, 0, 0, across, left.shape[1], finish,
            arguments, num_warps=4, maxnreg=168,
        )  # fmt: skip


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
    """The two matrices and the extent of the work, as `_product` gets them."""

    left: tma.tensor_descriptor
    right: tma.tensor_descriptor
    groups: gl.tuple
    down: gl.tensor
    across: gl.tensor
    depth: gl.tensor


class _Stages(NamedTuple):
    """The ring of buffers for the two operands."""

    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    """For each stage: the loads have filled it."""
    free: gl.shared_memory_descriptor
    """For each stage: the first warpgroup has multiplied it."""


class _Tile(NamedTuple):
    """The buffer for a finished tile, and the barriers that pass it to the epilogue and back."""

    halves: gl.shared_memory_descriptor
    filled: gl.shared_memory_descriptor
    emptied: gl.shared_memory_descriptor


@gluon.jit(do_not_specialize=["rows", "down", "across", "depth"])
def _product(
    left: tma.tensor_descriptor, right: tma.tensor_descriptor, groups: gl.tuple, only_if: gl.base_value,
    rows: gl.tensor, down: gl.tensor, across: gl.tensor, depth: gl.tensor, FINISH: gl.constexpr, arguments: gl.tuple,
) -> None:  # fmt: skip
    """The result has `down` x `across` tiles.

    `groups` is empty; or `Groups.used`, `Groups.tiles` and `Matrices.slots`, and then the sources and rows to gather.
    """
    if only_if is not None:
        if not gl.load(only_if):
            return
    if len(groups) > 0:
        down = gl.load(groups[0])
        if gl.program_id(0) >= down * across:
            return
    GATHERS: gl.constexpr = len(groups) > 3
    loaded = barriers(_STAGES, 1 + 8 * 32 * GATHERS)  # each thread that gathers arrives for its own copies
    stages = _Stages(buffers(left, _STAGES), buffers(right, _STAGES), loaded, barriers(_STAGES, 1))
    tile = _Tile(gl.allocate_shared_memory(left.dtype, [2, 128, 128], left.layout), barriers(1, 2), barriers(1, 1))
    operands = _Operands(left, right, groups, down, across, depth)
    fence_async_shared()
    gl.warp_specialize(
        [
            (_run_epilogue, (FINISH, arguments, groups, tile, rows, down, across)),
            (_multiply, (operands, stages, tile, gl.constexpr(0))),
            (_multiply, (operands, stages, tile, gl.constexpr(64))),
        ],
        [4, 4],
        [168, 168],
    )


@gluon.jit
def _tile_corner(tile: gl.tensor, down: gl.tensor, across: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """The first row of the tile with this number, and its column in tiles."""
    first, within = tile // (_BAND * across) * _BAND, tile % (_BAND * across)
    height = gl.minimum(down - first, _BAND)
    return (first + within % height) * TILE_ROWS, within // height


@gluon.jit
def _right_corner(right: tma.tensor_descriptor, slot: gl.tensor, column: gl.tensor, start: gl.tensor) -> gl.tuple:
    if len(right.block_shape) == 4:
        if right.block_shape[3] == TILE_COLUMNS:
            corner = [slot, 0, start, column * TILE_COLUMNS]
        else:
            corner = [slot, 0, column * right.block_shape[2], start]
    elif len(right.block_shape) == 3:
        corner = [0, column * 128, start]
    elif right.block_shape[0] == TILE_COLUMNS:
        corner = [column * TILE_COLUMNS, start]
    else:
        corner = [start, column * TILE_COLUMNS]
    return corner


@gluon.jit
def _cursor(operands: _Operands, index: gl.tensor, FIRST: gl.constexpr) -> gl.tuple:
    """The start of a tile: its index; its first row in `left`, or each gathered row's offset in units of `_DEPTH`; its
    column; its matrix's slot; and the depth reached."""
    down, across, groups = operands.down, operands.across, operands.groups
    row, column = _tile_corner(gl.minimum(index, down * across - 1), down, across)
    slot = gl.to_tensor(0)
    if len(groups) > 0:
        entry = groups[1] + row // TILE_ROWS * 3
        row, slot = gl.load(entry), gl.load(groups[2] + gl.load(entry + 2))
        if len(groups) > 3:
            each = gl.minimum(row + FIRST + gl.arange(0, 64, gl.SliceLayout(1, _GATHERED)), gl.load(entry + 1) - 1)
            row = gl.load(groups[3] + each) * (operands.depth // _DEPTH)
    return index, row, column, slot, gl.to_tensor(0)


@gluon.jit
def _load(
    operands: _Operands, stages: _Stages, cursor: gl.tuple, use: gl.tensor, FIRST: gl.constexpr, REUSED: gl.constexpr
) -> gl.tuple:
    """Fill the stage of `use` from `cursor`, and return the next cursor. It runs ahead of the products, across tiles.

    Each warpgroup gathers its own rows. The second starts the copy engine, once the first has finished with the stage.
    """
    index, row, column, slot, start = cursor
    stage, wanted = use % _STAGES, index < operands.down * operands.across
    loaded = stages.loaded.index(stage)
    GATHERS: gl.constexpr = len(operands.groups) > 3
    if FIRST == 0:
        if REUSED:
            mbarrier.arrive(stages.free.index(stage))
    else:
        if REUSED:
            await_use(stages.free, use)
        # The compiler makes the warps meet before the load. So none is still waiting when `free` is next used.
        mbarrier.expect(loaded, (TILE_COLUMNS if GATHERS else TILE_ROWS + TILE_COLUMNS) * _DEPTH * 2, wanted)
        corner = _right_corner(operands.right, slot, column, start)
        tma_load(operands.right, corner, loaded, stages.right.index(stage), wanted)
        if not GATHERS:
            tma_load(operands.left, [row, start], loaded, stages.left.index(stage), wanted)
    if GATHERS:
        if wanted:
            within = gl.multiple_of(start, _DEPTH) + gl.arange(0, _DEPTH, gl.SliceLayout(0, _GATHERED))
            places = operands.groups[4] + within[None, :] + row[:, None].to(gl.int64) * _DEPTH
            gather_load(stages.left.index(stage).slice(FIRST, 64), places)
            async_copy.mbarrier_arrive(loaded, increment_count=False)
    start += _DEPTH
    if start >= operands.depth:
        index, row, column, slot, start = _cursor(operands, index + gl.num_programs(0), FIRST)
    return index, row, column, slot, start


@gluon.jit
def _multiply(operands: _Operands, stages: _Stages, tile: _Tile, FIRST: gl.constexpr) -> None:
    """The warpgroup for the 64 rows of each tile from `FIRST` on. While it loads, the other has the tensor cores."""
    cursor = _cursor(operands, gl.program_id(0), FIRST)
    for stage in range(_STAGES):
        cursor = _load(operands, stages, cursor, stage, FIRST, False)
    use, done = 0, 0
    for _ in range(gl.program_id(0), operands.down * operands.across, gl.num_programs(0)):
        sums = gl.zeros((64, TILE_COLUMNS), gl.float32, _SUMS)
        for start in range(0, operands.depth, _DEPTH):
            await_use(stages.loaded, use)
            if len(operands.groups) > 3:
                fence_async_shared()  # the gathered rows did not come by the copy engine
            right = stages.right.index(use % _STAGES)
            if len(right.shape) == 4:
                right = right.reshape((right.shape[1] * right.shape[2], right.shape[3]))
            elif len(right.shape) == 3:
                right = right.reshape((TILE_COLUMNS, _DEPTH))
            if right.shape[0] == TILE_COLUMNS:
                right = right.permute((1, 0))
            left = stages.left.index(use % _STAGES).slice(FIRST, 64)
            sums = warpgroup_mma_wait(1, deps=[warpgroup_mma(left, right, sums, use_acc=start > 0, is_async=True)])
            if start > 0:
                sync_warps()  # all four warps have read the previous stage
                cursor = _load(operands, stages, cursor, use - 1, FIRST, True)
            use += 1
        narrowed = narrow(warpgroup_mma_wait(0, deps=[sums]))
        sync_warps()
        cursor = _load(operands, stages, cursor, use - 1, FIRST, True)
        first, second = narrowed.reshape(64, 2, 128).permute(0, 2, 1).split()
        await_room(tile.emptied, done)
        tile.halves.index(0).slice(FIRST, 64).store(first)
        tile.halves.index(1).slice(FIRST, 64).store(second)
        sync_warps()
        mbarrier.arrive(tile.filled.index(0))
        done += 1


@gluon.jit
def _run_epilogue(
    FINISH: gl.constexpr, arguments: gl.tuple, groups: gl.tuple, tile: _Tile, rows: gl.tensor, down: gl.tensor,
    across: gl.tensor,
) -> None:  # fmt: skip
    """The four warps that run the epilogue."""
    done = 0
    for index in range(gl.program_id(0), down * across, gl.num_programs(0)):
        row, column = _tile_corner(index, down, across)
        end = rows
        if len(groups) > 0:
            entry = groups[1] + row // TILE_ROWS * 3
            row, end = gl.load(entry), gl.load(entry + 1)
        await_use(tile.filled, done)
        FINISH(tile.halves, row, column, end, *arguments)
        sync_warps()
        mbarrier.arrive(tile.emptied.index(0))
        done += 1
