"""A Hugging Face model's config and safetensors files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open
from torch import Tensor

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.families import family_of
from yunmo_megatron.model.families.family import refuse_import

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

INDEX = "model.safetensors.index.json"


def fetch(model: str, *patterns: str) -> Path:
    """The local folder that holds a model, downloaded first if need be.

    Args:
        model: A folder, or a name on the Hugging Face hub.
        patterns: Globs for the top-level files to download.
    """
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), ignore_patterns=["*/*"]))
    except Exception as error:  # its HTTP client's errors share no base class
        raise ConfigError(
            f"'{model}' is not a folder, and the Hugging Face hub did not deliver it: {str(error).splitlines()[0]}"
        ) from None


def read_config(folder: Path, changes: Mapping[str, object] | None = None) -> PreTrainedConfig:
    """The config in `folder`, with `changes` to its fields. Raises `ConfigError` if it is invalid or of no family."""
    from transformers import AutoConfig

    try:
        content = json.loads((folder / "config.json").read_bytes())
        family = family_of((content | dict(changes or {}))["model_type"])
        content = family.text_fields(content) | dict(changes or {})
        if content.get("per_layer_config"):
            refuse_import("per_layer_config")
        return AutoConfig.for_model(**content | {"model_type": family.model_type})
    except ConfigError:
        raise
    except Exception as error:  # the errors of transformers' validators share no base class
        raise ConfigError(f"Cannot read {folder / 'config.json'} as a transformers config: {error!r}") from None


class TensorFiles:
    """The safetensors files in a model's `folder`, sharded or not.

    Attributes:
        paths: The file that holds each tensor, by the tensor's name. Tensors with no elements are left out.
        shapes: Each tensor's shape.
    """

    def __init__(self, folder: Path) -> None:
        self.paths: dict[str, Path] = {}
        self.shapes: dict[str, list[int]] = {}
        files = ["model.safetensors"]
        try:
            if not (folder / files[0]).exists() and (folder / INDEX).exists():
                files = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
            for name in files:
                with safe_open(folder / name, "pt") as file:
                    shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
                self.shapes |= shapes
                self.paths |= {key: folder / name for key, shape in shapes.items() if all(shape)}
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"Cannot read the weights in {folder}: {error}. They must be whole safetensors files, as "
                "save_pretrained writes them."
            ) from None

    def read(self, name: str, index: int | None = None) -> Tensor:
        """A copy of the named tensor, or of one entry of its first dimension, on the CPU."""
        with safe_open(self.paths[name], "pt") as file:  # a file kept open would keep the pages read in memory
            return (file.get_tensor(name) if index is None else file.get_slice(name)[index]).clone()
