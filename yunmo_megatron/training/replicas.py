"""Which ranks hold copies of each weight, and whether those copies are equal."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.dict_utils import nested_values
from megatron.core.dist_checkpointing.mapping import ShardedTensor
from megatron.core.transformer import MegatronModule
from megatron.core.utils import unwrap_model
from megatron.training import get_args
from torch import Tensor, nn

from yunmo_megatron.gathering import from_all_ranks
from yunmo_megatron.training.checksums import any_rank, differ, odd_ones_out, tensor_checksums


@dataclass
class _Copies:
    """Weights of which the ranks of `group` hold copies, in one order on all of them."""

    kind: str
    group: dist.ProcessGroup
    count: int
    held: dict[int, nn.Parameter]
    """Those that this rank has, by their place in that order."""

    def unequal(self, device: str) -> Tensor:
        """int64 `[held]`: the checksum of each weight whose copies differ, and -1 for the others."""
        sums = tensor_checksums([_plain(weight) for weight in self.held.values()], device)
        bounds = torch.full((2, self.count), -(1 << 62), device=device)
        bounds[:, list(self.held)] = torch.stack([sums, -sums])
        return sums.where(differ(bounds, [self.group])[list(self.held)], -1)


class Replicas:
    """Making one is a collective call, and so is `differences`.

    Data-parallel ranks hold copies of all weights. Between tensor-parallel ranks and pipeline stages, copies are the
    weights that a checkpoint stores in one place: norms, routers and tied embeddings, for example.
    """

    def __init__(self, chunks: Sequence[MegatronModule], device: str) -> None:
        self.device, models = device, unwrap_model(list(chunks))
        self.names = {weight: name for model in models for name, weight in _named_weights(model)}
        data = parallel_state.get_data_parallel_group(with_context_parallel=True)
        experts = parallel_state.get_expert_data_parallel_group()
        self.copies = []
        for kind, group in (("dense", data), ("experts", experts)):
            weights = [weight for weight in self.names if getattr(weight, "allreduce", True) == (kind == "dense")]
            if weights and group.size() > 1:
                self.copies.append(_Copies(kind, group, len(weights), dict(enumerate(weights))))
        if (group := parallel_state.get_model_parallel_group()).size() > 1 and get_args().ckpt_format == "torch_dist":
            places = {place: weight for model in models for place, weight in _places(model, data)}
            everywhere: list[list[str]] = [[] for _ in range(group.size())]
            dist.all_gather_object(everywhere, list(places), group)
            if shared := sorted(place for place, holders in Counter(chain(*everywhere)).items() if holders > 1):
                held = {index: places[place] for index, place in enumerate(shared) if place in places}
                self.copies.append(_Copies("model", group, len(shared), held))

    def differences(self) -> list[str]:
        """A line for each weight whose copies differ, with the ranks; the same on every rank."""
        results = [copies.unequal(self.device) for copies in self.copies]
        if not any_rank(torch.cat([torch.tensor([-1], device=self.device), *results]).max() >= 0):
            return []
        mine = {
            (copies.kind, dist.get_global_rank(copies.group, 0), index): (self.names[weight], checksum)
            for copies, result in zip(self.copies, results, strict=True)
            for (index, weight), checksum in zip(copies.held.items(), result.tolist(), strict=True)
            if checksum >= 0
        }
        holders, names = defaultdict(list), {}
        for rank, found in enumerate(from_all_ranks(mine)):
            for weight_id, (name, checksum) in found.items():
                names[weight_id] = name
                holders[weight_id].append((rank, checksum))
        return list(dict.fromkeys(f"{names[key]}: {odd_ones_out(sums)}" for key, sums in holders.items()))


def _named_weights(model: nn.Module) -> Iterator[tuple[str, nn.Parameter]]:
    """With layers numbered in the whole model, and not within this pipeline stage."""
    layers = {
        f"{path}.": f"{path.rpartition('.')[0]}.{layer.layer_number - 1}."
        for path, layer in model.named_modules()
        if path.rpartition(".")[0] == "decoder.layers" and getattr(layer, "layer_number", None)
    }
    for name, weight in model.named_parameters():
        local = ".".join(name.split(".")[:3]) + "."
        yield name.replace(local, layers.get(local, local), 1), weight


def _places(model: MegatronModule, data_group: dist.ProcessGroup) -> Iterator[tuple[str, nn.Parameter]]:
    """Each weight that a checkpoint stores as it is, with its key and its offset there."""
    stored = model.sharded_state_dict(metadata={"dp_cp_group": data_group})
    for shard in nested_values(stored):
        if isinstance(shard, ShardedTensor) and isinstance(shard.data, nn.Parameter):
            yield f"{shard.key} {shard.global_offset}", shard.data


def _plain(weight: Tensor) -> Tensor:
    return weight if type(weight) in (Tensor, nn.Parameter) else weight.dequantize()
