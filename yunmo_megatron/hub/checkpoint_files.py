"""Tensors of a Megatron `torch_dist` checkpoint, one at a time and whole, with neither Megatron nor ranks."""

import io
import warnings
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.checkpoint import FileSystemReader, TensorStorageMetadata

from yunmo_megatron.errors import ConfigError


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
