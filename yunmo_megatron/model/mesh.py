"""How a job's ranks divide among the kinds of parallelism."""

from __future__ import annotations

import math
from argparse import Namespace
from dataclasses import dataclass, replace

from yunmo_megatron.errors import ConfigError

MAX_WORLD_SIZE = 1 << 20
AXIS_FLAGS = {
    "tensor": "tensor-model-parallel-size",
    "pipeline": "pipeline-model-parallel-size",
    "context": "context-parallel-size",
    "expert": "expert-model-parallel-size",
}
"""Each named axis, and the Megatron flag that sets its size. Data parallelism takes the ranks that are left."""
GRID_FLAGS = {"tensor_x": "tp-x", "tensor_y": "tp-y"}
"""The two axes into which two-dimensional tensor parallelism divides the axis `tensor`."""


def share_between_nodes(ranks: int, near: int, *, all_to_all: bool) -> float:
    """The share of what a rank sends to a group of `ranks` that leaves its node, where `near` of them are.

    A ring leaves a node once, and all of its ranks there share that link's work.
    """
    if near == ranks:
        return 0.0
    return (ranks - near) / (ranks - 1) if all_to_all else 1 / near


def split_tensor_ranks(tensor: int, x: int, y: int) -> tuple[int, int]:
    """The sizes of X and Y. `tensor` is 1 if the user gave none, and an axis of 0 takes what the other leaves of it."""
    if not (x or y):
        raise ConfigError("Two-dimensional tensor parallelism needs the sizes of its axes. Add --tp-x X --tp-y Y.")
    sizes = x or max(1, tensor // y), y or max(1, tensor // x)
    if tensor not in (1, sizes[0] * sizes[1]):
        raise ConfigError(
            f"--tp-x {sizes[0]} times --tp-y {sizes[1]} is not --tensor-model-parallel-size {tensor}. Set that to "
            f"{sizes[0] * sizes[1]}, or change an axis."
        )
    return sizes


@dataclass(frozen=True, kw_only=True)
class Mesh:
    world: int = 1
    tensor: int = 1
    pipeline: int = 1
    context: int = 1
    expert: int = 1
    fixed_expert_tensor: int | None = None
    """`--expert-tensor-parallel-size`, if given."""
    sequence_parallel: bool = False
    two_dimensional: bool = False
    tensor_y: int = 1
    """The factor of `tensor` that splits the hidden size, and the tokens inside a block. 1 unless `two_dimensional`."""

    @classmethod
    def of(cls, args: Namespace, world: int | None = None, grid: tuple[int, int] | None = None) -> Mesh:
        """The mesh that Megatron's flags ask for, on `world` ranks; by default on the fewest that it needs.

        `grid` holds X and Y under two-dimensional tensor parallelism, as `split_tensor_ranks` takes them.
        """
        sizes = {axis: getattr(args, flag.replace("-", "_")) for axis, flag in AXIS_FLAGS.items()}
        for axis, size in sizes.items():
            if size < 1:
                raise ConfigError(f"--{AXIS_FLAGS[axis]} must be at least 1, got {size}.")
        mesh = cls(
            **sizes, fixed_expert_tensor=args.expert_tensor_parallel_size, sequence_parallel=args.sequence_parallel
        )
        mesh = mesh.on_grid(*split_tensor_ranks(mesh.tensor, *grid)) if grid else mesh
        world = world or mesh.smallest_world
        if max(world, mesh.smallest_world) > MAX_WORLD_SIZE:
            raise ConfigError(
                f"A job may have at most {MAX_WORLD_SIZE:,} ranks, and this one has or needs "
                f"{max(world, mesh.smallest_world):,}. Check the world size and the parallel sizes."
            )
        return replace(mesh, world=world)

    def on_grid(self, x: int, y: int) -> Mesh:
        """With x * y tensor-parallel ranks in two dimensions. Outside the layers, those are sequence-parallel."""
        return replace(self, tensor=x * y, tensor_y=y, two_dimensional=True, sequence_parallel=x * y > 1)

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in (*AXIS_FLAGS, *(GRID_FLAGS if self.two_dimensional else ()))}

    @property
    def tensor_x(self) -> int:
        """The tensor-parallel ranks among which heads and an MLP's inner channels are split."""
        return self.tensor // self.tensor_y

    @property
    def token_shards(self) -> int:
        """The ranks among which the tokens of one head are split: context parallelism, times the Y axis."""
        return self.context * self.tensor_y

    @property
    def expert_tensor(self) -> int:
        return self.fixed_expert_tensor or self.tensor

    @property
    def ranks_per_replica(self) -> int:
        return self.tensor * self.pipeline * self.context

    @property
    def data(self) -> int:
        return max(1, self.world // self.ranks_per_replica)

    @property
    def smallest_world(self) -> int:
        return math.lcm(self.ranks_per_replica, self.expert_tensor * self.expert * self.pipeline)

    @property
    def sequence_shards(self) -> int:
        """The tensor-parallel ranks among which the tokens of the residual stream are split."""
        return self.tensor if self.sequence_parallel else 1

    @property
    def sequence_multiple(self) -> int:
        """What a sequence's length must be a multiple of. Context parallelism cuts it into two chunks for each rank."""
        return math.lcm(2 * self.token_shards if self.token_shards > 1 else 1, self.context * self.sequence_shards)
