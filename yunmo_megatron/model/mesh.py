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

    @classmethod
    def of(cls, args: Namespace, world: int | None = None) -> Mesh:
        """The mesh that Megatron's flags ask for, on `world` ranks; by default on the fewest that it needs."""
        sizes = {axis: getattr(args, flag.replace("-", "_")) for axis, flag in AXIS_FLAGS.items()}
        for axis, size in sizes.items():
            if size < 1:
                raise ConfigError(f"--{AXIS_FLAGS[axis]} must be at least 1, got {size}.")
        mesh = cls(
            **sizes, fixed_expert_tensor=args.expert_tensor_parallel_size, sequence_parallel=args.sequence_parallel
        )
        world = world or mesh.smallest_world
        if max(world, mesh.smallest_world) > MAX_WORLD_SIZE:
            raise ConfigError(
                f"A job may have at most {MAX_WORLD_SIZE:,} ranks, and this one has or needs "
                f"{max(world, mesh.smallest_world):,}. Check the world size and the parallel sizes."
            )
        return replace(mesh, world=world)

    @property
    def sizes(self) -> dict[str, int]:
        return {axis: getattr(self, axis) for axis in AXIS_FLAGS}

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
        return math.lcm(2 * self.context if self.context > 1 else 1, self.context * self.sequence_shards)
