"""Two-dimensional tensor parallelism, with Ulysses over its Y axis and context parallelism together."""

from typing import Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import MEGATRON, MODEL, VALIDATE_ARGS
from yunmo_patches.checks.grid import REFUSED, grid_problems
from yunmo_patches.parts import grid_layers, grid_weights

patch = Patch(
    "tp-2d",
    order=45,
    flag="tp-2d",
    tensor_axes=("x", "y"),
    requires=["ulysses"],
    conflicts=["fp8"],
    refuses=REFUSED,
    supports=MEGATRON,
    precedes=MODEL,
    options={
        "x": Option(0, "Neighbouring ranks that split heads; 0 is the rest of TP", minimum=0, flags=("tp-x",)),
        "y": Option(0, "Ranks that split the hidden size; 0 is the rest of TP", minimum=0, flags=("tp-y",)),
        "chunks": Option(2, "The most pieces in which a linear layer overlaps its collectives and products", minimum=1),
    },
)
patch.check(grid_problems)
patch.include(grid_layers.changes, grid_weights.changes)


@patch.before(VALIDATE_ARGS, "args", proof=False)
def set_tensor_parallel_flags(arguments: dict[str, Any], settings: Settings) -> None:
    """Megatron sees x * y ranks with sequence parallelism. A checkpoint records the axes among its arguments."""
    assert settings.run is not None
    args, mesh = arguments["args"], settings.run.mesh
    args.tensor_model_parallel_size, args.sequence_parallel = mesh.tensor, mesh.sequence_parallel
    args.tp_y = mesh.tensor_y
