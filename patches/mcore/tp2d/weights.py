"""Weights that are blocks of a grid: their first values, their gradients, and their entries in a checkpoint."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.dist_checkpointing.mapping import (
    ShardedObject,
    ShardedStateDict,
    ShardedTensor,
    ShardedTensorFactory,
)
from torch import Tensor, nn

from yunmo_megatron.tp2d import Block, Grid
from yunmo_megatron.tp2d.blocks import Axis

_BLOCK = "grid_block"
"""A parameter carries it beside Megatron's own attributes of tensor parallelism, which can name only one axis."""

Offsets = Iterable[tuple[int, int, int]]


def block_in(grid: Grid, rows: Axis | None = None, columns: Axis | None = None) -> Block:
    return Block(rows=rows, columns=columns, x=grid.x, y=grid.y, rank=grid.group.rank())


def block_of(weight: object) -> Block | None:
    """None for a weight that Megatron's own attributes describe."""
    return getattr(weight, _BLOCK, None)


def set_block(weight: Tensor, block: Block) -> None:
    """Megatron counts a `tensor_model_parallel` weight in a norm on every rank, so only one copy is marked so."""
    vars(weight)[_BLOCK] = block
    if block.rows or block.columns:
        vars(weight).update(tensor_model_parallel=block.copy_index == 0, sequence_parallel=False)


def adopt_mixer_weights(mixer: nn.Module, grid: Grid) -> None:
    """Give a block to each weight that Megatron built for a mixer, whose tensor-parallel group is X."""
    for weight in mixer.parameters():
        if block_of(weight) is None:
            set_block(weight, block_in(grid, "x" if getattr(weight, "tensor_model_parallel", False) else None))


def _copies(weights: Iterable[nn.Parameter], grid: Grid) -> dict[dist.ProcessGroup, list[Any]]:
    """The weights that are split along one axis, under the group along the other."""
    axes = {grid.x_group: ("x",), grid.y_group: ("y",)}
    blocks = [(weight, block) for weight in weights if (block := block_of(weight))]
    found = {group: [weight for weight, block in blocks if block.copied_along == axes[group]] for group in axes}
    return {group: held for group, held in found.items() if held and group.size() > 1}


def equalize_copies(module: nn.Module, grid: Grid, device: str) -> None:
    """Each rank has drawn from a random stream of its own, except for weights that were made in host memory."""
    for group, weights in _copies(module.parameters(), grid).items():
        for weight in (weight for weight in weights if weight.device.type == device):
            dist.broadcast(weight.data, group=group, group_src=0)


def sum_gradients_of_copies(chunks: Iterable[nn.Module], grid: Grid) -> None:
    """One all-reduce along each axis. Megatron itself sums those of weights that every rank holds whole."""
    trained = (weight for chunk in chunks for weight in chunk.parameters() if weight.requires_grad)
    for group, weights in _copies(trained, grid).items():
        gradients = [own for weight in weights if (own := getattr(weight, "main_grad", weight.grad)) is not None]
        if gradients:
            flat = torch.cat([gradient.flatten() for gradient in gradients])
            dist.all_reduce(flat, group=group)
            for gradient, total in zip(gradients, flat.split([own.numel() for own in gradients]), strict=True):
                gradient.copy_(total.view_as(gradient))


def stored_block(weight: Tensor, key: str, offsets: Offsets, data_rank: int) -> ShardedTensor:
    """The weight's entry in a checkpoint, which has the key and the whole shape of any other layout's."""
    block, offsets = block_of(weight), tuple(offsets)
    assert block is not None
    own = [(len(offsets) + dim, *block.share(axis)) for dim, axis in enumerate((block.rows, block.columns)) if axis]
    return ShardedTensor.from_rank_offsets(
        key, weight, *offsets, *own, replica_id=(0, block.copy_index, data_rank), prepend_axis_num=len(offsets)
    )


def number_copies(stored: ShardedStateDict, mixer_prefix: str, grid: Grid) -> None:
    """Megatron numbers the copies of a mixer's entries within X, so each place along Y would have a first one."""
    for name, entry in stored.items():
        if name.startswith(mixer_prefix):
            block = None if isinstance(entry, ShardedObject) else block_of(entry.data)
            entry.replica_id = (0, block.copy_index if block else grid.group.rank(), entry.replica_id[2])


def keep_column_offsets(halves: ShardedTensorFactory, whole: ShardedTensor) -> ShardedTensorFactory:
    """Megatron's split of a weight into gate and up takes it for granted that a rank holds all columns."""

    def build(*args: object) -> list[ShardedTensor]:
        fields = "global_shape", "global_offset", "axis_fragmentations"
        return [
            replace(half, **{name: (*getattr(half, name)[:-1], getattr(whole, name)[-1]) for name in fields})
            for half in halves.build_fn(*args)
        ]

    block = block_of(whole.data)
    return replace(halves, build_fn=build) if block and block.columns else halves
