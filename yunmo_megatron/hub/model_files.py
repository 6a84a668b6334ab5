"""A Hugging Face model's config and safetensors files."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.from_config import MODEL_TYPES

_INDEX = "model.safetensors.index.json"


def fetch(model: str, *patterns: str) -> Path:
    """The model's folder. From the hub, only the files that match are brought."""
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # its HTTP client raises all kinds
        raise ConfigError(
            f"'{model}' is no folder, and the Hugging Face hub does not give it: {str(error).splitlines()[0]}"
        ) from None


def read_config(folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        content = json.loads((folder / "config.json").read_bytes())
        kind = content["model_type"]
        config = AutoConfig.for_model(**content) if kind in MODEL_TYPES else None
    except Exception as error:  # so do transformers' validators
        raise ConfigError(f"Cannot read {folder / 'config.json'} as a transformers config: {error!r}") from None
    if config is None:
        raise ConfigError(f"This model is of the type '{kind}'. These can be imported: {', '.join(MODEL_TYPES)}.")
    return config


class TensorFiles:
    def __init__(self, folder: Path) -> None:
        self.paths: dict[str, Path] = {}
        files = ["model.safetensors"]
        try:
            if not (folder / files[0]).exists() and (folder / _INDEX).exists():
                files = sorted(set(json.loads((folder / _INDEX).read_bytes())["weight_map"].values()))
            for name in files:
                with safe_open(folder / name, "pt") as file:
                    self.paths |= {key: folder / name for key in file.keys() if all(file.get_slice(key).get_shape())}  # noqa: SIM118
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"Cannot read the weights in {folder}: {error}. They must be whole safetensors files, as "
                "save_pretrained writes them."
            ) from None

    def read(self, name: str) -> Tensor:
        with safe_open(self.paths[name], "pt") as file:  # opened anew, or the pages read would stay mapped
            return file.get_tensor(name).clone()


def write_tensors(folder: Path, tensors: Iterable[tuple[str, Tensor]], shard_bytes: float) -> None:
    """One shard is in memory at a time."""
    shard, written, filled, total = dict[str, Tensor](), list[list[str]](), 0, 0

    def flush() -> None:
        save_file(shard, folder / str(len(written)), {"format": "pt"})
        (folder / str(len(written))).chmod(folder.stat().st_mode & 0o666)  # safetensors leaves it to its owner alone
        written.append(list(shard))
        shard.clear()

    for name, tensor in tensors:
        if shard and filled + tensor.nbytes > shard_bytes:
            flush()
            filled = 0
        shard[name], filled, total = tensor, filled + tensor.nbytes, total + tensor.nbytes
    flush()
    if len(written) == 1:
        (folder / "0").rename(folder / "model.safetensors")
        return
    files = [f"model-{index + 1:05d}-of-{len(written):05d}.safetensors" for index in range(len(written))]
    for index, file in enumerate(files):
        (folder / str(index)).rename(folder / file)
    places = {name: file for names, file in zip(written, files, strict=True) for name in names}
    (folder / _INDEX).write_text(json.dumps({"metadata": {"total_size": total}, "weight_map": places}, indent=1))
