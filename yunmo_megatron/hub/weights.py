"""Carrying weights across. Each tensor is accounted for on both sides, so that none is dropped or left random."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.checkpoint_files import CheckpointReader, write_checkpoint
from yunmo_megatron.hub.links import EMBEDDING, OUTPUT, Link, links_of
from yunmo_megatron.hub.model_files import TensorFiles, write_tensors


def import_weights(files: TensorFiles, config: Any, checkpoint: Path) -> torch.dtype:
    """Each tensor keeps its type. Returns the embedding's."""
    links = links_of(config)
    # transformers renames Kimi-Linear's dense blocks along with its experts when it saves.
    stored = {re.sub(r"\.block_sparse_moe\.(?=(gate|up|down)_proj)", ".mlp.", name): name for name in files.paths}
    wanted = {name for link in links for name in link.names}
    if missing := sorted(wanted - stored.keys()):
        raise ConfigError(f"The weights lack {missing[0]}, which config.json calls for. Fetch the model again.")
    embedding = files.read(links[0].names[0])
    if embedding.shape != (config.vocab_size, config.hidden_size):
        raise ConfigError(f"The embedding is {tuple(embedding.shape)}, which is not what config.json says.")
    for name in sorted(stored.keys() - wanted):
        if not (name.endswith("inv_freq") or (name == "lm_head.weight" and torch.equal(files.read(name), embedding))):
            raise ConfigError(
                f"The weights hold {name}, which a {config.model_type} of this config.json does not have."
            )
    dtype = embedding.dtype
    del embedding

    def joined(link: Link) -> Tensor:
        try:
            return link.join([files.read(stored[name]) for name in link.names])
        except RuntimeError:
            raise ConfigError(f"{link.names[0]} does not have the shape that config.json calls for.") from None

    write_checkpoint(checkpoint, ((link, joined(link)) for link in links))
    return dtype


def export_weights(checkpoint: Path, config: Any, folder: Path, dtype: torch.dtype | None, shard_bytes: float) -> None:
    """Sets `config.dtype`. Tensors that Megatron keeps in fp32 beside 16-bit weights stay in fp32."""
    reader, links = CheckpointReader(checkpoint), links_of(config)
    keys, stored = {link.key for link in links}, {key for key in reader.shapes if "optimizer." not in key}
    if extra := sorted(stored - keys):
        raise ConfigError(f"This model cannot be exported: {config.model_type} has no place for {extra[0]}.")
    if missing := sorted(key for key in keys - stored if not key.endswith("expert_bias")):
        raise ConfigError(f"{checkpoint} lacks {missing[0]}, which its flags call for.")
    usual = reader.dtypes[EMBEDDING]
    config.dtype = dtype or usual

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for link in links:
            tensor = reader.read(link.key, link.index) if link.key in stored else torch.zeros(config.num_local_experts)
            tensor = tensor[: config.vocab_size] if link.key in (EMBEDDING, OUTPUT) else tensor
            delicate = link.key.endswith(("A_log", "dt_bias", "expert_bias"))
            tensor = tensor if dtype is None or delicate else tensor.to(dtype)
            if not tensor.isfinite().all():
                raise ConfigError(f"{link.key} is not finite as {tensor.dtype}. Export with a wider --dtype.")
            yield from link.split(tensor).items()
            if link.key.endswith("router.weight") and not config.n_shared_experts:  # transformers builds them 0 wide
                for name in ("gate", "up", "down"):
                    empty = tensor[:0].clone()
                    own = link.names[0].replace("gate.weight", f"shared_experts.{name}_proj.weight")
                    yield own, empty.T if name == "down" else empty

    write_tensors(folder, tensors(), shard_bytes)
