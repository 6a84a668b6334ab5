"""Where each of a rank's weights lies in the whole model, and which part of it the rank's optimizer updates."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor, ShardedTensorFactory
from megatron.core.optimizer import DistributedOptimizer, MegatronOptimizer
from megatron.core.transformer import MegatronModule
from torch import Tensor, nn

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.norm_names import with_separate_norms
from yunmo_megatron.optimizer_chains import leaves
from yunmo_megatron.verification.recordings import Piece, fitted


@dataclass(frozen=True)
class _Part:
    """A block of a weight that is one block in the checkpoint too. A fused weight has several."""

    name: str
    shape: tuple[int, ...]
    where: tuple[slice, ...]
    entries: Tensor
    """Shaped like the block: each entry's place in the rank's flattened weight."""
    is_padded: bool


@dataclass
class Shard:
    """A rank's weight; or a buffer that training changes, such as a router's expert bias."""

    tensor: Tensor
    parts: list[_Part]
    master: Tensor | None = None
    """What the rank's optimizer updates: the entries `owned` of the flattened weight."""
    owned: slice | None = None
    """None for all of them."""

    @property
    def is_trained(self) -> bool:
        return isinstance(self.tensor, nn.Parameter) and self.tensor.requires_grad

    def pieces(self, values: Tensor, span: slice | None = None) -> Iterator[tuple[str, Piece]]:
        """Copies of `values`, which has an entry for each of the weight's, or for those in `span`."""
        flat, held = values.detach().reshape(-1).cpu(), None
        if span is not None:
            spanned, flat = flat, flat.new_zeros(self.tensor.numel())
            held = torch.zeros_like(flat, dtype=torch.bool)
            flat[span], held[span] = spanned, True
        for part in self.parts:
            own = None if held is None else held[part.entries]
            yield part.name, Piece(part.shape, part.where, flat[part.entries], own)

    def cut_from(self, whole_of: Callable[[str], Tensor]) -> Tensor:
        """This rank's flattened share of the whole tensors that `whole_of` gives by name."""
        flat = torch.zeros(self.tensor.numel())
        for part in self.parts:
            flat[part.entries] = fitted(whole_of(part.name), part.shape)[part.where]
        return flat.to(self.tensor.device)


def find_shards(models: Sequence[MegatronModule], optimizer: MegatronOptimizer) -> list[Shard]:
    """Placed as a checkpoint would place them, but with a name of its own for each layer."""
    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    shards: dict[int, Shard] = {}
    for model in models:
        tensors = {id(tensor) for tensor in (*model.parameters(), *model.buffers()) if tensor.is_floating_point()}
        stored = model.sharded_state_dict(metadata={"dp_cp_group": group, "non_homogeneous_layers": True})
        for entry in nested_values(stored):
            if isinstance(entry, ShardedTensor | ShardedTensorFactory) and id(entry.data) in tensors:
                shards[id(entry.data)] = Shard(entry.data, list(_parts(entry)))
        if lost := [name for name, weight in model.named_parameters() if id(weight) not in shards]:
            raise ConfigError(
                f"The model's sharded_state_dict() does not hold the weight {lost[0]} itself, so `yunmo verify` cannot "
                "tell where it lies in the whole model."
            )
    for owner in leaves(optimizer):
        updated = {id(master) for group in owner.optimizer.param_groups for master in group["params"]}
        for shard in shards.values():
            _claim(owner, updated, shard)
    return list(shards.values())


def _parts(entry: ShardedTensor | ShardedTensorFactory) -> Iterator[_Part]:
    entries = torch.arange(entry.data.numel()).view(entry.data.shape)
    blocks = [(entry, entries)]
    if isinstance(entry, ShardedTensorFactory):
        built = entry.build_fn(entry.key, entries, entry.replica_id, None)
        blocks = [(block, block.data) for block in nested_values(built)]
    for block, places in blocks:
        sizes = (*[1] * block.prepend_axis_num, *block.local_shape)
        where = tuple(slice(start, start + size) for start, size in zip(block.global_offset, sizes, strict=True))
        shape = tuple(map(int, block.global_shape))
        yield _Part(with_separate_norms(block.key), shape, where, places.reshape(sizes), block.allow_shape_mismatch)


def _claim(owner: MegatronOptimizer, updated: set[int], shard: Shard) -> None:
    weight = shard.tensor
    if isinstance(owner, DistributedOptimizer):
        if weight in owner.model_param_gbuf_map:
            span = owner._get_model_param_range_map(weight)["param"]
            group, index = owner.model_param_group_index_map[weight]
            shard.master = owner.optimizer.param_groups[group]["params"][index]
            shard.owned = slice(span.start, span.end)
    elif id(master := getattr(weight, "main_param", weight)) in updated:
        shard.master = master
