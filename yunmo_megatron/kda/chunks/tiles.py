"""What the kernels that work on a tile, one chunk of one head, have in common."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared

from yunmo_megatron.hopper.compat import sync_warps
from yunmo_megatron.kda.chunks.decay import CHUNK

_MATRIX = gl.constexpr(gl.NVMMASharedLayout(128, 16))


@gluon.constexpr_function
def row_layout(width: int, warps: int) -> gl.BlockedLayout:
    """The layout of `[tokens, channels]` in which a thread has neighbours in global memory."""
    return gl.BlockedLayout([1, 8], [256 // width, width // 8], [warps, 1], [1, 0])


@gluon.jit
def indices(LAYOUT: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The rows and the columns of `[CHUNK, CHUNK]`."""
    rows, columns = gl.arange(0, CHUNK, gl.SliceLayout(1, LAYOUT)), gl.arange(0, CHUNK, gl.SliceLayout(0, LAYOUT))
    return rows[:, None], columns[None, :]


@gluon.jit
def clear_beyond(length: gl.tensor, tiles: gl.tuple, WARPS: gl.constexpr) -> None:
    """A document's last chunk is loaded with the next document's first tokens. Make those zero."""
    if length < CHUNK:
        ROWS: gl.constexpr = row_layout(tiles[0].shape[1], WARPS)
        real = gl.arange(0, CHUNK, gl.SliceLayout(1, ROWS))[:, None] < length
        for index in gl.static_range(len(tiles)):
            loaded = tiles[index].load(ROWS)
            tiles[index].store(gl.where(real, loaded, gl.zeros_like(loaded)))
        fence_async_shared()
        sync_warps()


@gluon.jit
def left_operand(x: gl.tensor) -> gl.tensor:
    """A product's result as the next one's left operand. Nothing moves."""
    return gl.convert_layout(x, gl.DotOperandLayout(0, x.type.layout, 2))


@gluon.jit
def to_shared(x: gl.tensor) -> gl.shared_memory_descriptor:
    """`x` in shared memory, for products that are waited for at once. The compiler adds the barriers."""
    matrix = gl.allocate_shared_memory(x.dtype, x.shape, _MATRIX, x)
    fence_async_shared()
    return matrix


@gluon.jit
def store_rows(first: gl.tensor, x: gl.tensor, stride: gl.tensor, length: gl.tensor) -> None:
    """Store the first `length` rows of `x`, which is in a `row_layout`."""
    tokens = gl.arange(0, CHUNK, gl.SliceLayout(1, x.type.layout))[:, None]
    channels = gl.arange(0, x.shape[1], gl.SliceLayout(0, x.type.layout))[None, :]
    gl.store(first + tokens * stride + channels, x.to(first.dtype.element_ty), tokens < length)
