"""The process groups of the grid, and those of Y and context parallelism together."""

from __future__ import annotations

import copy
from dataclasses import dataclass
from datetime import timedelta

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig

from yunmo_megatron import ConfigError, Settings
from yunmo_megatron.config.degrees import ulysses_degree
from yunmo_megatron.model.mesh import split_tensor_ranks
from yunmo_megatron.tp2d import Grid


@dataclass(frozen=True)
class GridGroups:
    grid: Grid
    sequence: dist.ProcessGroup
    """Y and context parallelism, in the order of the context-parallel rank and then of the place along Y.

    A zigzag over Y within each shard of a zigzag over context-parallel ranks is a zigzag over this group.
    """
    hybrid: list[dist.ProcessGroup] | None
    """Within that: the ranks of an all-to-all and those of a ring, if attention has both."""

    @classmethod
    def create(cls, config: TransformerConfig, settings: Settings) -> GridGroups:
        """Every rank of the job must call it."""
        tensor, context = parallel_state.get_tensor_model_parallel_group(), config.context_parallel_size
        x, y = split_tensor_ranks(tensor.size(), settings.options["x"], settings.options["y"])
        ranks = torch.arange(dist.get_world_size()).view(-1, context, y, x)
        shared = dist.get_process_group_ranks(parallel_state.get_tensor_and_context_parallel_group())
        if tensor.size() != x * y or shared not in ranks.flatten(1).tolist():
            raise ConfigError(
                f"Patch 'tp-2d' needs tensor-parallel groups of {x} x {y} consecutive ranks, and then context "
                "parallelism. Initialize Megatron with that size, in its default order."
            )
        timeout = timedelta(minutes=settings.run.args.distributed_timeout_minutes) if settings.run else None

        def own_group(members: torch.Tensor, name: str) -> dist.ProcessGroup:
            lists = members.flatten(0, -2).tolist()
            made = [parallel_state.create_group(own, timeout, group_desc=f"{name}_GROUP") for own in lists]
            return next(group for group, own in zip(made, lists, strict=True) if dist.get_rank() in own)

        along_x, along_y = own_group(ranks, "TENSOR_X"), own_group(ranks.mT, "TENSOR_Y")
        grid = Grid(group=tensor, x_group=along_x, y_group=along_y, chunks=settings.options["chunks"])
        sequence, hybrid = ranks.flatten(1, 2).mT, None
        degree = ulysses_degree(settings.patches["ulysses"], context * y, config.num_attention_heads // x)
        if 1 < degree < context * y:
            levels = sequence.unflatten(-1, (-1, degree))
            hybrid = [own_group(levels, "Y_AND_CONTEXT_ALL_TO_ALL"), own_group(levels.mT, "Y_AND_CONTEXT_RING")]
        return cls(grid, own_group(sequence, "Y_AND_CONTEXT"), hybrid)

    def for_a_mixer(
        self, config: TransformerConfig, groups: ProcessGroupCollection
    ) -> tuple[TransformerConfig, ProcessGroupCollection]:
        """To a mixer, X is all of tensor parallelism, and Y is one more factor of context parallelism."""
        config, groups = copy.copy(config), copy.copy(groups)
        config.tensor_model_parallel_size, config.context_parallel_size = self.grid.x, self.sequence.size()
        groups.tp, groups.cp, groups.hcp = self.grid.x_group, self.sequence, self.hybrid
        return config, groups
