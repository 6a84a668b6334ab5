"""Loading the distributed optimizer's state, in Megatron's default format, from the other kind of layers.

That format (`dp_reshardable`) stores flat buffers, in which the parameters lie in the order in which the model has
registered them. Transformer Engine's layers register them in another order than ours, in buffers of the same size, so
stock would silently give weights one another's values. Here each parameter reads from where the writer had it.
"""

import re
from argparse import Namespace
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.dist_checkpointing.mapping import LocalNonpersistentObject, ShardedTensor
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBuffer
from megatron.core.optimizer import DistributedOptimizer
from megatron.core.optimizer.param_layout import PerBufferParamLayout
from torch import Tensor

from yunmo_megatron import ConfigError
from yunmo_patches.mcore.checkpoints.keys import FUSED_NORMS

_SAVED_LAYERS = "yunmo_saved_layers"
"""In the `metadata` that Megatron passes to every `sharded_state_dict`."""
_REORDERED = "yunmo_reordered"
_EXPERT = re.compile(r"(.*\.experts\.)(?:local_experts\.(\d+)\.)?linear_fc(\d)\.(weight|bias)(\d*)")
_REMEDY = (
    "Resume it once with --transformer-impl {} --dist-ckpt-optim-fully-reshardable and save, or add --no-load-optim."
)


@dataclass(frozen=True)
class SavedLayers:
    transformer_impl: str
    grouped_experts: bool
    fused_latent_norms: bool


def record_saved_layers(metadata: dict[str, Any], saved: Namespace, current: Namespace) -> None:
    """If the checkpoint's flags, `saved`, name other layers than this run's, note them in `metadata`."""
    impl, sharding = getattr(saved, "transformer_impl", None), metadata.get("distrib_optim_sharding_type")
    if impl in (None, current.transformer_impl):
        return
    if sharding not in (None, "dp_reshardable", *DistributedOptimizer.checkpoint_fully_reshardable_formats):
        raise ConfigError(
            f"The optimizer's state, in the format {sharding}, fits only the layers that saved it. "
            + _REMEDY.format(impl)
        )
    grouped = bool(getattr(saved, "hybrid_layer_pattern", None) or getattr(saved, "moe_grouped_gemm", False))
    metadata[_SAVED_LAYERS] = SavedLayers(impl, impl != "local" and grouped, getattr(saved, "qk_layernorm", False))


def retarget(optimizer: DistributedOptimizer, state: dict[Any, Any], metadata: Mapping[str, Any]) -> dict[Any, Any]:
    """Point each tensor in `state`, Megatron's request for the load, at its place in the writer's buffers."""
    saved = metadata.get(_SAVED_LAYERS)
    if saved is None:
        return state
    layouts = [_saved_layout(optimizer, buffer, saved) for buffer in optimizer.buffers]
    for index, weight, owned, tensors in _entries(optimizer, state, drop_padding=True):
        layout = layouts[index]
        start, _, bucket = layout.param_index_map[weight]
        for tensor in (value for value in tensors.values() if isinstance(value, ShardedTensor)):
            tensor.key = re.sub(r"bucket_idx_\d+", f"bucket_idx_{bucket}", tensor.key)
            tensor.global_shape = (layout.per_bucket_numel_unpadded[bucket],)
            tensor.global_offset = (start - layout.bucket_indices[bucket][0] + owned.start,)
    for key in ("per_bucket_numel", "per_bucket_numel_unpadded"):  # the load checks each bucket's size by itself
        state[key] = LocalNonpersistentObject(state[key].data)
    return state | {_REORDERED: LocalNonpersistentObject(saved)}


def check_master_weights(optimizer: DistributedOptimizer, state: dict[Any, Any]) -> None:
    """After a reordered load, each master weight must round to the model's weight, which was loaded by its name."""
    saved = state.get(_REORDERED)
    if saved is None:
        return
    for _, weight, owned, tensors in _entries(optimizer, state):
        loaded = weight.detach().flatten()[owned]
        if type(loaded) is Tensor and not torch.equal(tensors["param"].to(loaded), loaded):
            raise ConfigError(
                "The optimizer's state was saved from other layers, and cannot be matched to these. "
                + _REMEDY.format(saved.transformer_impl)
            )


def _entries(
    optimizer: DistributedOptimizer, state: dict[Any, Any], *, drop_padding: bool = False
) -> Iterator[tuple[int, Tensor, slice, dict[str, Any]]]:
    """For each parameter of which this rank has a part: its buffer's index, itself, that part, and its state."""
    for index, ranges in enumerate(optimizer.gbuf_ranges):
        for buckets, bucket_states in zip(ranges.values(), state[index].values(), strict=True):
            for bucket, entries in zip(buckets, bucket_states, strict=True):
                if drop_padding:
                    entries[:] = [entry for entry in entries if not entry["padding"].unwrap()]
                for (weight, maps), entry in zip(bucket["param_map"].items(), entries, strict=True):
                    yield index, weight, slice(maps["param"].start, maps["param"].end), entry


def _saved_layout(
    optimizer: DistributedOptimizer, buffer: _ParamAndGradBuffer, saved: SavedLayers
) -> PerBufferParamLayout:
    chunk = next(c for c in optimizer.model_chunks if buffer in (*c.buffers, *c.expert_parallel_buffers))
    weights, members = dict(chunk.module.named_parameters()), set(buffer.params)
    ordered = [weights[name] for name in registration_order(list(weights), saved) if weights[name] in members]
    return optimizer._compute_per_buffer_param_layout(
        ordered, chunk.bucket_size, buffer.data_parallel_world_size, buffer.ddp_config
    )


def registration_order(names: list[str], layers: SavedLayers) -> list[str]:
    """A model's parameter names, from either kind of layers, in the order in which `layers` register them."""
    places = {name: index for index, name in enumerate(names)}
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for name, index in places.items():
        for prefix in (name[: match.end()] for match in re.finditer(r"\.", name)):
            first.setdefault(prefix, index)
            last[prefix] = index

    def place(name: str) -> tuple[float, ...]:
        if expert := _EXPERT.fullmatch(name):
            number, linear, is_bias = int(expert[2] or expert[5] or 0), int(expert[3]), expert[4] == "bias"
            return first[expert[1]], *((linear, number) if layers.grouped_experts else (number, linear)), is_bias
        for apart, fused in FUSED_NORMS:
            layer, found, _ = name.rpartition(fused if layers.transformer_impl == "local" else apart)
            if found and layers.transformer_impl == "local":
                module = f"{layer}{fused.partition('.')[0]}."
                inside = apart.startswith("self_attention.")  # MLA registers its latents' norms last
                return last[module] + 0.5 if inside else first[module] - 0.5, places[name]
            linear_prefix = layer + fused.removesuffix("layer_norm_")
            is_kda = f"{layer}self_attention.beta_proj." in first  # its `in_proj`, unlike GDN's, has no norm inside
            if (
                found
                and linear_prefix in first
                and not is_kda
                and (layers.fused_latent_norms or "self_attention." not in apart)
            ):
                return first[linear_prefix] - 0.5, places[name]
        return (places[name],)

    return sorted(names, key=place)
