"""Tensors of a Megatron `torch_dist` checkpoint, one at a time and whole, with neither Megatron nor ranks."""

import io
import json
import pickle
import re
import warnings
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.distributed.checkpoint.filesystem import FileSystemReader, _StorageInfo
from torch.distributed.checkpoint.metadata import (
    BytesStorageMetadata,
    ChunkStorageMetadata,
    Metadata,
    MetadataIndex,
    TensorProperties,
    TensorStorageMetadata,
)

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.links import Link

_DATA = "__0_0.distcp"
_COMMON_STATE = {"checkpoint_version": 3.1, "iteration": 0, "content_metadata": {"singleton_local_shards": False}}


class CheckpointReader:
    def __init__(self, checkpoint: Path) -> None:
        if not (checkpoint / ".metadata").is_file():
            raise ConfigError(f"{checkpoint} is not a checkpoint in Megatron's torch_dist format.")
        with warnings.catch_warnings(record=True):
            metadata = FileSystemReader(checkpoint).read_metadata()
        entries = metadata.state_dict_metadata
        self.checkpoint = checkpoint
        self._tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
        self._places = {(index.fqn, index.offset): place for index, place in metadata.storage_data.items()}
        self.shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
        self.dtypes = {key: entry.properties.dtype for key, entry in self._tensors.items()}

    def read(self, key: str, leading: tuple[int, ...] = ()) -> Tensor:
        """The tensor, or its entry at the `leading` indices: Megatron stacks layers, and experts, in one tensor."""
        entry, depth = self._tensors[key], len(leading)
        whole = torch.zeros(entry.size[depth:], dtype=entry.properties.dtype)
        for chunk in entry.chunks:
            inside = [index - offset for index, offset in zip(leading, chunk.offsets, strict=False)]
            if all(0 <= index < size for index, size in zip(inside, chunk.sizes, strict=False)):
                place = self._places[key, chunk.offsets]
                with (self.checkpoint / place.relative_path).open("rb") as file:
                    file.seek(place.offset)
                    part = torch.load(io.BytesIO(file.read(place.length)), map_location="cpu", weights_only=True)
                region = tuple(
                    slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True)
                )
                whole[region[depth:]] = part.view(chunk.sizes)[tuple(inside)]
        return whole


def write_checkpoint(folder: Path, entries: Iterable[tuple[Link, Tensor]]) -> None:
    """Weights alone, written as they come. PyTorch's own writer wants all of them in memory."""
    folder.mkdir(parents=True)
    metadata, objects = Metadata({}, storage_data={}, version="1.0.0"), dict[str, Any]()
    with (folder / _DATA).open("wb") as file:

        def store(index: MetadataIndex, value: Any) -> None:
            start = file.tell()
            torch.save(value, file)
            metadata.storage_data[index] = _StorageInfo(_DATA, start, file.tell() - start)

        for link, tensor in entries:
            size, properties = torch.Size((*link.count, *tensor.shape)), TensorProperties(tensor.dtype)
            entry: Any = metadata.state_dict_metadata.setdefault(link.key, TensorStorageMetadata(properties, size, []))
            if entry.size != size:
                raise ConfigError(
                    f"{link.names[0]} does not have the shape that it has in the other layers or experts."
                )
            chunk, offsets = tensor[(None,) * len(link.index)], torch.Size((*link.index, *[0] * tensor.dim()))
            entry.chunks.append(ChunkStorageMetadata(offsets, chunk.shape))
            store(MetadataIndex(link.key, offsets), chunk)
            # Megatron asks for an "extra state" of each linear layer, and of Transformer Engine's core attention.
            module, shard = re.sub(r"\.weight\..*|\.\w+$", "", link.key), f"{(*link.index, 0)[0]}_{(*link.count, 1)[0]}"
            for own in (module, module.replace("linear_proj", "core_attention")):
                objects[f"{own}._extra_state/shard_{shard}"] = None
        objects["common_state/shard_0_1"] = _COMMON_STATE
        for key, value in objects.items():
            metadata.state_dict_metadata[key] = BytesStorageMetadata()
            store(MetadataIndex(key), [value])
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
