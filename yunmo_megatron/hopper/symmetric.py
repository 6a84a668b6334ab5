"""A chain of symmetric matrix products in one launch, for Muon's Newton-Schulz iteration.

Only half of each result is computed, in blocks of 128 x 128, and each block is also stored as its mirror image. A job
is two blocks of one row. Programs take jobs in order from a counter, and a job starts once its own matrix has finished
the earlier products. So no product waits for the last jobs of the one before, as separate launches would.

One warp takes jobs and loads their operands, two warpgroups multiply, and two warps store the previous job's result.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import torch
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
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from yunmo_megatron.hopper.compat import sync_warps, tma_load, tma_store
from yunmo_megatron.hopper.launching import Address, launch, on_device
from yunmo_megatron.hopper.shared import await_room, await_use, barriers, buffers, packed

_BLOCK, _DEPTH, _STAGES = gl.constexpr(128), gl.constexpr(64), gl.constexpr(3)
_STRIP_BYTES = gl.constexpr(_BLOCK.value * _DEPTH.value * 2)
"""All copies move strips of `[_BLOCK, _DEPTH]`. A job's result is four of them."""
_TICKETS = gl.constexpr(4)
"""How many jobs the loading warp may be ahead of the storing warps."""
_BAND = 8
"""Rows of blocks that are visited together, so that neighbouring programs share operands in L2."""
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 256, 16]))
_STRIP = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_QUARTER = gl.constexpr(gl.NVMMADistributedLayout([2, 0], [2, 1], [16, 8]))
"""The layout in which the storing warps hold a quarter of a block. It transposes as it is stored."""


def symmetric_chain(x: Tensor, slots: Tensor, products: tuple[Sequence[float], ...]) -> None:
    """Compute `out = alpha * left @ right.mT + beta * left + diagonal * I` for each product in turn.

    Args:
        x: fp16 `[batch, n, m]`, with `n` and `m` multiples of 8.
        slots: Contiguous fp16 `[slots, batch, n, n]`.
        products: Each is `(out, left, right, alpha, beta, diagonal)`. The first three are indices into `slots`, and
            `out` differs from the other two. In the first product, `left = right = -1` stands for `x`, and `beta` is 0.
    """
    x, (batch, size, length), device = packed(x), x.shape, x.device
    pairs, table = _pairs_on(-(-size // _BLOCK.value), device), _table_on(products, device)
    counters, pair_count = torch.zeros(1 + batch, dtype=torch.int32, device=device), pairs.shape[0]
    jobs = len(products) * batch * pair_count
    with on_device(device):
        launch(
            _symmetric_chain, device, (min(jobs, _multiprocessors(device)), 1, 1),
            _strips(x.data_ptr(), batch, size, length), _strips(slots.data_ptr(), slots.shape[0] * batch, size, size),
            table, pairs, counters, jobs, batch, pair_count, size, length if products[0][1] < 0 else size,
            num_warps=4, maxnreg=168,
        )  # fmt: skip


@functools.lru_cache(maxsize=1024)
def _strips(pointer: int, count: int, rows: int, columns: int) -> TensorDescriptor:
    """For contiguous fp16 matrices."""
    shape, strides, strip = [count, rows, columns], [rows * columns, columns, 1], [1, _BLOCK.value, _DEPTH.value]
    return TensorDescriptor(
        Address(pointer, torch.float16), shape, strides, strip, gl.NVMMASharedLayout(128, 16, rank=3)
    )


@functools.cache
def _multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def pairs_of_blocks(count: int) -> list[tuple[int, int, int]]:
    """Jobs `(row, column, column)` that cover each of `count` x `count` blocks or its mirror image, once.

    They are the lower triangle, except that rows of odd length trade a block. If one block is left, it is taken twice.
    """
    rows = [list(range(row + 1)) for row in range(count)]
    for row in range(0, count - 2, 4):
        rows[row + 2].remove(row)
        rows[row].append(row + 2)
    pairs = [
        (row, own[at], own[min(at + 1, len(own) - 1)]) for row, own in enumerate(rows) for at in range(0, len(own), 2)
    ]
    return sorted(pairs, key=lambda pair: (pair[0] // _BAND, pair[1] // 2, pair[0]))


@functools.cache
def _pairs_on(count: int, device: torch.device) -> Tensor:
    return torch.tensor(pairs_of_blocks(count), dtype=torch.int32, device=device) * _BLOCK.value


@functools.cache
def _table_on(products: tuple[Sequence[float], ...], device: torch.device) -> Tensor:
    return torch.tensor(products, dtype=torch.float32, device=device)


class _Work(NamedTuple):
    """What there is to do. Jobs are numbered by product, then by matrix, then by pair of blocks."""

    products: gl.tensor
    pairs: gl.tensor
    counters: gl.tensor
    """The jobs taken; then for each matrix the jobs finished."""
    jobs: gl.tensor
    batch: gl.tensor
    pair_count: gl.tensor
    size: gl.tensor
    length: gl.tensor
    """The inner dimension of the first product."""


class _Place(NamedTuple):
    """Where a job reads and writes."""

    matrix: gl.tensor
    out: gl.tensor
    """Like `left` and `right`, an index into all the slots' matrices. It is negative for `x`."""
    left: gl.tensor
    right: gl.tensor
    row: gl.tensor
    first: gl.tensor
    """Like `second`, the column at which a block begins."""
    second: gl.tensor


class _Shared(NamedTuple):
    """A program's shared memory."""

    tickets: gl.shared_memory_descriptor
    """A ring of the numbers of this program's jobs."""
    issued: gl.shared_memory_descriptor
    """For each ticket: it is written, and its job's operands are complete."""
    retired: gl.shared_memory_descriptor
    """For each ticket: its job is finished."""
    left: gl.shared_memory_descriptor
    right: gl.shared_memory_descriptor
    loaded: gl.shared_memory_descriptor
    """For each stage of `left` and `right`: the copy engine has filled it."""
    read: gl.shared_memory_descriptor
    """For each stage: it has been multiplied."""
    strips: gl.shared_memory_descriptor
    """A job's addend, and then its result."""
    prepared: gl.shared_memory_descriptor
    """`strips` is free, and holds the addend if there is one."""
    filled: gl.shared_memory_descriptor
    """`strips` holds the result."""


@gluon.jit(do_not_specialize=["jobs", "batch", "pair_count", "size", "length"])
def _symmetric_chain(
    x: tma.tensor_descriptor, slots: tma.tensor_descriptor, products: gl.tensor, pairs: gl.tensor, counters: gl.tensor,
    jobs: gl.tensor, batch: gl.tensor, pair_count: gl.tensor, size: gl.tensor, length: gl.tensor,
) -> None:  # fmt: skip
    work = _Work(products, pairs, counters, jobs, batch, pair_count, size, length)
    shared = _Shared(
        gl.allocate_shared_memory(gl.int32, [_TICKETS, 1], gl.SwizzledSharedLayout(1, 1, 1, [0])),
        barriers(_TICKETS, 1), barriers(_TICKETS, 1), buffers(slots, _STAGES),
        gl.allocate_shared_memory(slots.dtype, [_STAGES, 2, _BLOCK, _DEPTH], slots.layout),
        barriers(_STAGES, 1), barriers(_STAGES, 2), buffers(slots, 4), barriers(1, 1), barriers(1, 2),
    )  # fmt: skip
    fence_async_shared()
    gl.warp_specialize(
        [
            (_multiply, (work, shared, gl.constexpr(0))),
            (_multiply, (work, shared, gl.constexpr(64))),
            (_store, (work, shared, slots)),
            (_load, (work, shared, x, slots)),
        ],
        [4, 2, 1],
        [192, 120, 120],
    )


@gluon.jit
def _product(work: _Work, job: gl.tensor) -> gl.tensor:
    """A pointer to the job's row of `products`."""
    return work.products + gl.minimum(job, work.jobs - 1) // (work.pair_count * work.batch) * 6


@gluon.jit
def _depth(work: _Work, job: gl.tensor) -> gl.tensor:
    return gl.where(job < work.pair_count * work.batch, work.length, work.size)


@gluon.jit
def _decode(work: _Work, job: gl.tensor) -> _Place:
    product, pair = _product(work, job), work.pairs + job % work.pair_count * 3
    matrix = job // work.pair_count % work.batch
    out, left, right = (
        gl.load(product).to(gl.int32),
        gl.load(product + 1).to(gl.int32),
        gl.load(product + 2).to(gl.int32),
    )
    return _Place(
        matrix, out * work.batch + matrix, left * work.batch + matrix, right * work.batch + matrix, gl.load(pair),
        gl.load(pair + 1), gl.load(pair + 2),
    )  # fmt: skip


@gluon.jit
def _await_ticket(shared: _Shared, turn: gl.tensor) -> gl.tensor:
    """The number of this program's job `turn`. A number past the last job ends the program."""
    await_use(shared.issued, turn)
    return gl.max(shared.tickets.index(turn % _TICKETS).load(gl.BlockedLayout([1], [32], [gl.num_warps()], [0])), 0)


@gluon.jit
def _instruction(TEXT: gl.constexpr) -> None:
    """PTX for which Gluon has no name, run by every thread."""
    gl.inline_asm_elementwise(TEXT + " mov.b32 $0, $1;", "=r,r", [gl.to_tensor(0)], gl.int32, False, 1)


@gluon.jit
def _load(work: _Work, shared: _Shared, x: tma.tensor_descriptor, slots: tma.tensor_descriptor) -> None:
    """The warp that takes jobs. It waits only for jobs that running programs have taken, so it cannot deadlock."""
    job, turn, use = gl.atomic_add(work.counters, 1, sem="relaxed"), 0, 0
    place = _decode(work, job)
    while job < work.jobs:
        earlier = job // (work.pair_count * work.batch) * work.pair_count
        while gl.atomic_add(work.counters + 1 + place.matrix, 0, sem="acquire") < earlier:
            pass
        _instruction("fence.proxy.async;")
        _issue(shared, turn, job)
        current, depth = place, _depth(work, job)
        ahead = gl.minimum(depth, _STAGES * _DEPTH)
        use = _load_operands(shared, x, slots, current, 0, ahead, use)
        job, turn = gl.atomic_add(work.counters, 1, sem="relaxed"), turn + 1  # now, while all stages are full
        place = _decode(work, job)
        use = _load_operands(shared, x, slots, current, ahead, depth, use)
    _issue(shared, turn, job)


@gluon.jit
def _issue(shared: _Shared, turn: gl.tensor, job: gl.tensor) -> None:
    await_room(shared.retired, turn)
    shared.tickets.index(turn % _TICKETS).store(gl.full([1], job, gl.int32, gl.BlockedLayout([1], [32], [1], [0])))
    sync_warps()
    mbarrier.arrive(shared.issued.index(turn % _TICKETS))


@gluon.jit
def _load_operands(
    shared: _Shared, x: tma.tensor_descriptor, slots: tma.tensor_descriptor, place: _Place, first: gl.tensor,
    stop: gl.tensor, use: gl.tensor,
) -> gl.tensor:  # fmt: skip
    for start in range(first, stop, _DEPTH):
        await_room(shared.read, use)
        if place.left < 0:
            _load_stage(shared, x, place.matrix, place.matrix, place, start, use % _STAGES)
        else:
            _load_stage(shared, slots, place.left, place.right, place, start, use % _STAGES)
        use += 1
    return use


@gluon.jit
def _load_stage(
    shared: _Shared, source: tma.tensor_descriptor, left: gl.tensor, right: gl.tensor, place: _Place, start: gl.tensor,
    stage: gl.tensor,
) -> None:  # fmt: skip
    loaded = shared.loaded.index(stage)
    mbarrier.expect(loaded, 3 * _STRIP_BYTES)
    tma_load(source, [left, place.row, start], loaded, shared.left.index(stage))
    tma_load(source, [right, place.first, start], loaded, shared.right.index(stage).slice(0, 1))
    tma_load(source, [right, place.second, start], loaded, shared.right.index(stage).slice(1, 1))


@gluon.jit
def _multiply(work: _Work, shared: _Shared, FIRST: gl.constexpr) -> None:
    """The warpgroup for 64 rows from `FIRST` on. It adds the addend before it rounds, since the two nearly cancel."""
    turn, use = 0, 0
    job = _await_ticket(shared, turn)
    while job < work.jobs:
        product = _product(work, job)
        alpha, beta = gl.load(product + 3), gl.load(product + 4)
        sums = gl.zeros((64, 2 * _BLOCK), gl.float32, _SUMS)
        for start in range(0, _depth(work, job), _DEPTH):
            await_use(shared.loaded, use)
            left = shared.left.index(use % _STAGES).reshape((_BLOCK, _DEPTH)).slice(FIRST, 64)
            right = shared.right.index(use % _STAGES).reshape((2 * _BLOCK, _DEPTH)).permute((1, 0))
            sums = warpgroup_mma_wait(1, deps=[warpgroup_mma(left, right, sums, use_acc=start > 0, is_async=True)])
            sync_warps()
            mbarrier.arrive(shared.read.index((use + _STAGES - 1) % _STAGES), pred=start > 0)
            use += 1
        sums = warpgroup_mma_wait(0, deps=[sums])
        sync_warps()
        mbarrier.arrive(shared.read.index((use - 1) % _STAGES))
        first, second = _halves(sums)
        results = _halves(first) + _halves(second)
        await_use(shared.prepared, turn)
        for index in gl.static_range(4):
            strip = shared.strips.index(index).reshape((_BLOCK, _DEPTH)).slice(FIRST, 64)
            result = gl.convert_layout(results[index], _STRIP, assert_trivial=True) * alpha
            if beta != 0:
                result += strip.load(_STRIP).to(gl.float32) * beta
            strip.store(
                gl.inline_asm_elementwise("cvt.rn.f16x2.f32 $0, $2, $1;", "=r,r,r", [result], gl.float16, True, 2)
            )
        fence_async_shared()
        sync_warps()
        mbarrier.arrive(shared.filled.index(0))
        turn += 1
        job = _await_ticket(shared, turn)


@gluon.jit
def _halves(tile: gl.tensor) -> gl.tuple:
    return tile.reshape(64, 2, tile.shape[1] // 2).permute(0, 2, 1).split()


@gluon.jit
def _store(work: _Work, shared: _Shared, slots: tma.tensor_descriptor) -> None:
    """The two warps that fetch a job's addend, and store its result and the mirror image."""
    turn = 0
    job = _await_ticket(shared, turn)
    while job < work.jobs:
        product, place, prepared = _product(work, job), _decode(work, job), shared.prepared.index(0)
        out, row, columns = place.out, place.row, (place.first, place.second)
        adds, diagonal = gl.load(product + 4) != 0, gl.load(product + 5)
        _instruction("fence.proxy.async;")
        sync_warps()
        mbarrier.expect(prepared, 4 * _STRIP_BYTES, adds)
        for index in gl.static_range(4):
            corner = [place.left, row, columns[index // 2] + index % 2 * _DEPTH]
            tma_load(slots, corner, prepared, shared.strips.index(index), adds)
        sync_warps()
        mbarrier.arrive(prepared, pred=not adds)
        await_use(shared.filled, turn)
        for index in gl.static_range(4):
            if columns[index // 2] != row:
                tma_store(slots, [out, row, columns[index // 2] + index % 2 * _DEPTH], shared.strips.index(index))
        tma.store_wait(0)
        sync_warps()
        for half in gl.static_range(2):
            _mirror(shared.strips.index(2 * half), shared.strips.index(2 * half + 1), columns[half] == row, diagonal)
        fence_async_shared()
        sync_warps()
        for index in gl.static_range(4):
            tma_store(slots, [out, columns[index // 2], row + index % 2 * _DEPTH], shared.strips.index(index))
        _instruction("cp.async.bulk.wait_group 0; fence.proxy.async;")  # `store_wait` returns before the data arrives
        sync_warps()
        gl.atomic_add(work.counters + 1 + place.matrix, 1, sem="release")
        sync_warps()
        mbarrier.arrive(shared.retired.index(turn % _TICKETS))
        turn += 1
        job = _await_ticket(shared, turn)


@gluon.jit
def _mirror(
    first: gl.shared_memory_descriptor, second: gl.shared_memory_descriptor, on_diagonal: gl.tensor, diagonal: gl.tensor
) -> None:
    """Transpose the block in two strips. One on the diagonal keeps its lower triangle, to be symmetric to the bit."""
    strips = first.reshape((_BLOCK, _DEPTH)), second.reshape((_BLOCK, _DEPTH))
    above, below = strips[1].slice(0, _DEPTH), strips[0].slice(_DEPTH, _DEPTH)
    upper, lower = above.load(_QUARTER), below.load(_QUARTER)
    sync_warps()
    above.store(lower.permute(1, 0))
    if not on_diagonal:
        below.store(upper.permute(1, 0))
    for index in gl.static_range(2):
        place = strips[index].slice(index * _DEPTH, _DEPTH)
        square = place.load(_QUARTER)
        sync_warps()
        place.store(square.permute(1, 0))
        if on_diagonal:
            sync_warps()
            rows, columns = (
                gl.arange(0, _DEPTH, gl.SliceLayout(1, _QUARTER)),
                gl.arange(0, _DEPTH, gl.SliceLayout(0, _QUARTER)),
            )
            square = gl.where(rows[:, None] >= columns[None, :], square, place.load(_QUARTER))
            raised = (square.to(gl.float32) + diagonal).to(square.dtype)
            sync_warps()
            place.store(gl.where(rows[:, None] == columns[None, :], raised, square))
