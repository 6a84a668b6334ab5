"""Writing safetensors files one tensor at a time. The library's own writer needs a whole file's tensors in memory."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path

import torch
from torch import Tensor

from yunmo_megatron.hub.model_files import INDEX

_DTYPES = {torch.float64: "F64", torch.float32: "F32", torch.float16: "F16", torch.bfloat16: "BF16"}


def write_tensors(
    folder: Path, outline: Mapping[str, Tensor], tensors: Iterable[tuple[str, Tensor]], shard_bytes: float
) -> None:
    """Write tensors under the file names that `save_pretrained` uses.

    Args:
        folder: An existing folder.
        outline: For each name, a tensor of the same shape and dtype, which may be on the meta device.
        tensors: Each tensor with its name.
        shard_bytes: The largest size of a shard, in bytes. A larger tensor gets a shard to itself.
    """
    shards, places = _shards(outline, shard_bytes), dict[str, tuple[str, int]]()
    for number, shard in enumerate(shards, 1):
        file_name = f"model-{number:05d}-of-{len(shards):05d}.safetensors" if shards[1:] else "model.safetensors"
        places |= {name: (file_name, start) for name, start in _write_header(folder / file_name, shard).items()}
    if shards[1:]:
        contents = {
            "metadata": {"total_size": sum(tensor.nbytes for tensor in outline.values())},
            "weight_map": {name: file_name for name, (file_name, _) in places.items()},
        }
        (folder / INDEX).write_text(json.dumps(contents, indent=1))
    for name, tensor in tensors:
        assert (tensor.shape, tensor.dtype) == (outline[name].shape, outline[name].dtype), name
        file_name, start = places.pop(name)
        with (folder / file_name).open("r+b") as file:
            file.seek(start)
            file.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
    assert not places, places


def _shards(outline: Mapping[str, Tensor], shard_bytes: float) -> list[dict[str, Tensor]]:
    shards, filled_bytes = [dict[str, Tensor]()], 0
    for name, tensor in outline.items():
        if shards[-1] and filled_bytes + tensor.nbytes > shard_bytes:
            shards.append({})
            filled_bytes = 0
        shards[-1][name] = tensor
        filled_bytes += tensor.nbytes
    return shards


def _write_header(path: Path, shard: Mapping[str, Tensor]) -> dict[str, int]:
    """Begin the file, and return where in it each tensor is to start. Wider dtypes come first, so all are aligned."""
    header: dict[str, object] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    for name, tensor in sorted(shard.items(), key=lambda item: -item[1].itemsize):
        starts[name], end = end, end + tensor.nbytes
        header[name] = {"dtype": _DTYPES[tensor.dtype], "shape": tensor.shape, "data_offsets": [starts[name], end]}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    path.write_bytes(len(text).to_bytes(8, "little") + text)
    return {name: 8 + len(text) + start for name, start in starts.items()}
