"""Reading and writing a Megatron `torch_dist` checkpoint one unsharded tensor at a time, without Megatron."""

import io
import json
import pickle
import re
import warnings
from collections.abc import Collection, Iterable
from itertools import product
from pathlib import Path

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
from yunmo_megatron.model.families.links import Link
from yunmo_megatron.model.norm_names import FUSED_NORMS

_DATA_FILE = "__0_0.distcp"
_COMMON_STATE = {"checkpoint_version": 3.1, "iteration": 0, "content_metadata": {"singleton_local_shards": False}}


class CheckpointReader:
    """Reads the tensors of a checkpoint that was saved at any parallel layout.

    Args:
        checkpoint: One step's folder, such as `run/iter_0000100`.

    Attributes:
        shapes: The unsharded shape of each tensor, by its key.
        dtypes: The dtype of each tensor, by its key.
    """

    def __init__(self, checkpoint: Path) -> None:
        if not (checkpoint / ".metadata").is_file():
            raise ConfigError(f"{checkpoint} is not a checkpoint in Megatron's torch_dist format.")
        with warnings.catch_warnings(record=True):
            metadata = FileSystemReader(checkpoint).read_metadata()
        entries = metadata.state_dict_metadata
        self.checkpoint = checkpoint
        self._tensors = {key: entry for key, entry in entries.items() if isinstance(entry, TensorStorageMetadata)}
        self._locations = {(index.fqn, index.offset): where for index, where in metadata.storage_data.items()}
        self._chunks: dict[tuple[str, int], dict[tuple[int, ...], list[ChunkStorageMetadata]]] = {}
        self.shapes = {key: tuple(entry.size) for key, entry in self._tensors.items()}
        self.dtypes = {key: entry.properties.dtype for key, entry in self._tensors.items()}

    def read(self, key: str, leading: tuple[int, ...] = ()) -> Tensor:
        """Assemble a tensor from its shards, on the CPU.

        Args:
            key: The tensor's key in the checkpoint.
            leading: Indices into its first dimensions, to read one of the layers or experts that Megatron stacks.

        Returns:
            A tensor of the shape `shapes[key][len(leading):]`.
        """
        entry, depth = self._tensors[key], len(leading)
        whole = torch.zeros(entry.size[depth:], dtype=entry.properties.dtype)
        for chunk in self._chunks_by_index(key, depth).get(leading, ()):
            within_chunk = tuple(index - offset for index, offset in zip(leading, chunk.offsets, strict=False))
            location = self._locations[key, chunk.offsets]
            with (self.checkpoint / location.relative_path).open("rb") as file:
                file.seek(location.offset)
                part = torch.load(io.BytesIO(file.read(location.length)), map_location="cpu", weights_only=True)
            region = tuple(slice(start, start + size) for start, size in zip(chunk.offsets, chunk.sizes, strict=True))
            whole[region[depth:]] = part.view(chunk.sizes)[within_chunk]
        return whole

    def _chunks_by_index(self, key: str, depth: int) -> dict[tuple[int, ...], list[ChunkStorageMetadata]]:
        """A stack of experts has thousands of chunks, too many to search for each expert."""
        if (key, depth) not in self._chunks:
            found = self._chunks[key, depth] = {}
            for chunk in self._tensors[key].chunks:
                spans = (range(chunk.offsets[axis], chunk.offsets[axis] + chunk.sizes[axis]) for axis in range(depth))
                for index in product(*spans):
                    found.setdefault(index, []).append(chunk)
        return self._chunks[key, depth]


def locate(link: Link, keys: Collection[str]) -> tuple[str, tuple[int, ...]] | None:
    """The key and the leading indices of a link's tensor in a checkpoint with these `keys`; None if it has none.

    Whether layers are stacked depends on the run's flags, and a norm's name on whose layers it had.
    """
    places = [(link.key, link.index)]
    if within_layer := re.fullmatch(r"decoder\.layers\.(\D.*)", link.key):
        places.append((f"decoder.layers.{link.index[0]}.{within_layer[1]}", link.index[1:]))
    for key, index in places:
        renamed = (key.replace(f".{one}", f".{other}") for pair in FUSED_NORMS for one, other in (pair, pair[::-1]))
        if stored := key if key in keys else next((own for own in renamed if own in keys), None):
            return stored, index
    return None


def write_checkpoint(folder: Path, entries: Iterable[tuple[Link, Tensor]]) -> None:
    """Write a checkpoint that holds weights and no optimizer state.

    Each tensor is written as it arrives, whereas PyTorch's writer needs all of them in memory at once.

    Args:
        folder: The folder to create.
        entries: Each link with its tensor. For a stacked link, that is the one layer's or expert's tensor.
    """
    folder.mkdir(parents=True)
    metadata = Metadata({}, storage_data={}, version="1.0.0")
    stacks, objects = dict[str, TensorStorageMetadata](), dict[str, object]()
    with (folder / _DATA_FILE).open("wb") as file:

        def store(index: MetadataIndex, value: object) -> None:
            start = file.tell()
            torch.save(value, file)
            metadata.storage_data[index] = _StorageInfo(_DATA_FILE, start, file.tell() - start)

        for link, tensor in entries:
            size, properties = torch.Size((*link.count, *tensor.shape)), TensorProperties(tensor.dtype)
            entry = stacks.setdefault(link.key, TensorStorageMetadata(properties, size, []))
            if entry.size != size:
                raise ConfigError(
                    f"{link.names[0]} does not have the shape that it has in the other layers or experts."
                )
            entry.properties.dtype = torch.promote_types(entry.properties.dtype, tensor.dtype)  # layers may differ
            chunk, offsets = tensor[(None,) * len(link.index)], torch.Size((*link.index, *[0] * tensor.dim()))
            entry.chunks.append(ChunkStorageMetadata(offsets, chunk.shape))
            store(MetadataIndex(link.key, offsets), chunk)
            # Megatron asks for an "extra state" of each linear layer, and of Transformer Engine's core attention.
            module = re.sub(r"\.weight\..*|\.\w+$", "", link.key)
            shard = "_".join(".".join(map(str, numbers)) for numbers in (link.index or (0,), link.count or (1,)))
            for owner in (module, module.replace("linear_proj", "core_attention")):
                objects[f"{owner}._extra_state/shard_{shard}"] = None
        metadata.state_dict_metadata.update(stacks)
        objects["common_state/shard_0_1"] = _COMMON_STATE
        for key, value in objects.items():
            metadata.state_dict_metadata[key] = BytesStorageMetadata()
            store(MetadataIndex(key), [value])
    (folder / ".metadata").write_bytes(pickle.dumps(metadata))
    (folder / "metadata.json").write_text(json.dumps({"sharded_backend": "torch_dist", "sharded_backend_version": 1}))
