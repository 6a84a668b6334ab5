"""What becomes of the tiles of the experts' grouped products. `product` describes the first four arguments of each."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from yunmo_megatron.hopper.product import ONCE, STRIP, STRIP_ROWS, STRIPS, TILE_COLUMNS, strip, strip_indices
from yunmo_megatron.hopper.swiglu import locate, sigmoid_of


@gluon.jit
def _each_row(vector: gl.tensor, row: gl.tensor, rows: gl.tensor) -> gl.tensor:
    """The entries for the strip that starts at `row`, as a column."""
    down, _ = strip_indices()
    return gl.load(vector + row + down, down < rows - row, 0)


@gluon.jit
def activate(
    halves: gl.shared_memory_descriptor, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, factors: gl.tensor,
    gate_up: gl.base_value, activation: gl.tensor, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """The tile's halves are gate and up. Stores them, unless `gate_up` is None, and `factor * silu(gate) * up`."""
    weights: gl.tuple = ()
    for index in gl.static_range(STRIPS):
        weights += (_each_row(factors, row + index * STRIP_ROWS, rows),)
    for index in gl.static_range(STRIPS):
        gate, up = strip(halves, 0, index), strip(halves, 1, index)
        if gate_up is not None:
            start, offsets, inside = locate(row + index * STRIP_ROWS, tile_column * 128, rows, WIDTH, 2 * WIDTH)
            gl.store(gate_up + start + offsets, gate, inside, eviction_policy=ONCE)
            gl.store(gate_up + start + WIDTH + offsets, up, inside, eviction_policy=ONCE)
        start, offsets, inside = locate(row + index * STRIP_ROWS, tile_column * 128, rows, WIDTH, WIDTH)
        gate32 = gate.to(gl.float32)
        weighted = gate32 * sigmoid_of(gate32) * up.to(gl.float32) * weights[index]
        gl.store(activation + start + offsets, weighted.to(gate.dtype), inside, eviction_policy=ONCE)


@gluon.jit
def store(
    halves: gl.shared_memory_descriptor, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, out: gl.tensor,
    targets: gl.base_value, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """Stores the tile as it is: in its own rows of `out`, or in those that `targets` names."""
    down, across = strip_indices()
    places: gl.tuple = ()
    for index in gl.static_range(STRIPS):
        first = row + index * STRIP_ROWS
        places += (first + down if targets is None else _each_row(targets, first, rows),)
    for index in gl.static_range(STRIPS):
        for half in gl.static_range(2):
            column = tile_column * TILE_COLUMNS + half * 128
            _, _, inside = locate(row + index * STRIP_ROWS, column, rows, WIDTH, WIDTH)
            place = out + places[index].to(gl.int64) * WIDTH + column + across
            gl.store(place, strip(halves, half, index), inside, eviction_policy=ONCE)


@gluon.jit
def _saved(gate_up: gl.tensor, row: gl.tensor, column: gl.tensor, rows: gl.tensor, WIDTH: gl.constexpr) -> gl.tuple:
    start, offsets, inside = locate(row, column, rows, WIDTH, 2 * WIDTH)
    gate = gl.load(gate_up + start + offsets, inside, 0.0, eviction_policy=ONCE)
    return gate, gl.load(gate_up + start + WIDTH + offsets, inside, 0.0, eviction_policy=ONCE)


@gluon.jit
def differentiate(
    halves: gl.shared_memory_descriptor, row: gl.tensor, tile_column: gl.tensor, rows: gl.tensor, factors: gl.tensor,
    gate_up: gl.tensor, dgate_up: gl.tensor, activation: gl.tensor, dfactors: gl.tensor, WIDTH: gl.constexpr,
) -> None:  # fmt: skip
    """The tile is the gradient of the weighted activation.

    Stores that activation again, the gradients of gate and up, and this tile's term of each factor's gradient.
    """
    left, down = tile_column * TILE_COLUMNS, gl.arange(0, STRIP_ROWS, gl.SliceLayout(1, STRIP))
    ahead = _saved(gate_up, row, left, rows, WIDTH), _saved(gate_up, row, left + 128, rows, WIDTH)
    next_factor = _each_row(factors, row, rows)
    for index in gl.static_range(STRIPS):
        first, saved, factor = row + index * STRIP_ROWS, ahead, next_factor
        if index + 1 < STRIPS:
            below = first + STRIP_ROWS
            ahead = _saved(gate_up, below, left, rows, WIDTH), _saved(gate_up, below, left + 128, rows, WIDTH)
            next_factor = _each_row(factors, below, rows)
        dfactor = gl.zeros((STRIP_ROWS,), gl.float32, gl.SliceLayout(1, STRIP))
        for half in gl.static_range(2):
            gate, up = saved[half][0].to(gl.float32), saved[half][1].to(gl.float32)
            sigmoid, dweighted = sigmoid_of(gate), strip(halves, half, index).to(gl.float32)
            plain, dscaled = gate * sigmoid * up, dweighted * factor * sigmoid
            dfactor += gl.sum(dweighted * plain, 1)
            start, offsets, inside = locate(first, left + half * 128, rows, WIDTH, 2 * WIDTH)
            dgate = dscaled * up * (1 + gate * (1 - sigmoid))
            gl.store(dgate_up + start + offsets, dgate.to(gl.bfloat16), inside, eviction_policy=ONCE)
            gl.store(dgate_up + start + WIDTH + offsets, (dscaled * gate).to(gl.bfloat16), inside, eviction_policy=ONCE)
            start, offsets, inside = locate(first, left + half * 128, rows, WIDTH, WIDTH)
            gl.store(activation + start + offsets, (plain * factor).to(gl.bfloat16), inside, eviction_policy=ONCE)

        gl.store(dfactors + (first + down) * gl.cdiv(WIDTH, TILE_COLUMNS) + tile_column, dfactor, down < rows - first)
