"""Which rank holds what of a `DTensor`, as FSDP2, HSDP and PyTorch's tensor parallelism shard one."""

import functools
from collections.abc import Sequence

import torch.distributed as dist
from torch import Tensor
from torch.distributed.tensor import DTensor, Placement

from yunmo_megatron.optim.matrices import Indices, Matrices, Piece, pieces


def local(tensor: Tensor) -> Tensor:
    """This rank's shard, which shares memory with `tensor`. A plain tensor is its own shard."""
    return tensor.to_local() if isinstance(tensor, DTensor) else tensor


def local_gradient(param: Tensor) -> Tensor:
    """The gradient of `local(param)`. A partial sum, as sequence parallelism leaves it, is reduced."""
    assert param.grad is not None
    if isinstance(param, DTensor) and isinstance(param.grad, DTensor) and param.grad.placements != param.placements:
        param.grad = param.grad.redistribute(placements=param.placements)
    return local(param.grad)


def local_indices(param: Tensor, dim: int) -> Indices:
    """The indices along `dim` that this rank holds."""
    if not isinstance(param, DTensor):
        return (range(param.shape[dim]),)
    dim, coordinate = dim % param.dim(), param.device_mesh.get_coordinate()
    assert coordinate is not None
    held = held_indices(param.shape[dim], dim, param.placements, param.device_mesh.shape, coordinate)
    if sum(map(len, held)) != param.to_local().shape[dim]:
        raise ValueError(
            f"MuonClip cannot tell which part of a weight {tuple(param.shape)} the placements {param.placements} put "
            f"in a shard {tuple(param.to_local().shape)}. Choose sizes that the mesh {param.device_mesh.shape} divides."
        )
    return held


def held_indices(
    size: int, dim: int, placements: Sequence[Placement], mesh_shape: Sequence[int], coordinate: Sequence[int]
) -> Indices:
    """Of `size` indices along `dim`, those that the rank at `coordinate` of a mesh holds."""
    cuts = [
        (ranks, index, getattr(placement, "split_factor", 1))
        for placement, ranks, index in zip(placements, mesh_shape, coordinate, strict=True)
        if _sharded_dim(placement) == dim
    ]
    if len(cuts) == 2 and cuts[0][2] == cuts[1][0] and cuts[1][2] == 1:  # FSDP2 shards what tensor parallelism left
        cuts = [cuts[1], (*cuts[0][:2], 1)]
    held: Indices = (range(size),)
    for ranks, index, strides in cuts:
        held = tuple(run for stride in range(strides) for run in _chunk(_chunk(held, strides, stride), ranks, index))
    return held


def sharded_pieces(
    param: DTensor, matrices: Matrices, per_head: bool = False
) -> tuple[list[Piece], dist.ProcessGroup | None]:
    """This rank's pieces of the logical matrices in `param`, and the ranks that hold the rest of them, or replicas.

    Ranks that hold other entries of a stack are not among those, so experts that are whole on a rank do not travel.
    """
    mesh, coordinate = param.device_mesh, param.device_mesh.get_coordinate()
    assert coordinate is not None
    for dim in range(param.dim()):
        local_indices(param, dim)
    apart = [param.dim() == 3 and _sharded_dim(placement) == 0 for placement in param.placements]
    peers = mesh.mesh[tuple(own if fixed else slice(None) for own, fixed in zip(coordinate, apart, strict=True))]
    joint = [axis for axis, fixed in enumerate(apart) if not fixed and mesh.size(axis) > 1]
    group: dist.ProcessGroup | None
    if len(joint) > 1:
        group = _group_of(tuple(sorted(peers.flatten().tolist())), dist.group.WORLD)
    else:
        group = mesh.get_group(joint[0]) if joint else None
    places = dict(zip(mesh.mesh.flatten().tolist(), (mesh.mesh >= 0).nonzero().tolist(), strict=True))
    ranks = dist.get_process_group_ranks(group) if group else [dist.get_rank()]

    def held(dim: int, rank: int) -> Indices:
        return held_indices(param.shape[dim], dim, param.placements, mesh.shape, places[rank])

    shards = [(held(param.dim() - 2, rank), held(param.dim() - 1, rank)) for rank in ranks]
    shape = (*param.to_local().shape[:-2], *param.shape[-2:])
    return pieces(matrices, shape, shards, ranks.index(dist.get_rank()), per_head=per_head), group


@functools.cache
def _group_of(ranks: tuple[int, ...], world: dist.ProcessGroup) -> dist.ProcessGroup:
    return world if len(ranks) == world.size() else dist.new_group(list(ranks), use_local_synchronization=True)


def _sharded_dim(placement: Placement) -> int | None:
    if placement.is_partial():
        raise ValueError("MuonClip cannot update a weight that is a partial sum. Shard it or replicate it.")
    return getattr(placement, "dim", None)


def _chunk(runs: Indices, chunks: int, index: int) -> Indices:
    """Chunk `index` of `torch.chunk`, which leaves the last chunks short or empty."""
    size = -(-sum(map(len, runs)) // chunks)
    start, found = index * size, []
    for run in runs:
        found.append(run[max(start, 0) : max(start + size, 0)])
        start -= len(run)
    return tuple(filter(None, found))
