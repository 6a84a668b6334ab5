"""A Hugging Face model's config and safetensors files."""

from __future__ import annotations

import json
from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import TYPE_CHECKING

from safetensors import SafetensorError, safe_open
from torch import Tensor

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.config_changes import check_changes, check_one_rotary_base, with_changes
from yunmo_megatron.model.families import family_of
from yunmo_megatron.model.families.family import refuse_import

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"
_SINGLE_FILE = "model.safetensors"


def fetch(model: str, *patterns: str) -> Path:
    """The local folder that holds a model, downloaded first if need be.

    Args:
        model: A folder, or a name on the Hugging Face hub.
        patterns: Globs for the files to download. Of subfolders only chat templates, `*.jinja`, are taken.
    """
    if Path(model).is_dir():
        return Path(model)
    from huggingface_hub import snapshot_download

    nested = [f"*/*{suffix}" for suffix in {Path(pattern).suffix for pattern in patterns} - {".jinja"}]
    try:
        return Path(snapshot_download(model, allow_patterns=list(patterns), ignore_patterns=nested))
    except Exception as error:  # its HTTP client's errors share no base class
        raise ConfigError(
            f"'{model}' is not a folder, and the Hugging Face hub did not deliver it: {str(error).splitlines()[0]}"
        ) from None


def read_config(folder: Path, changes: Mapping[str, object] | None = None) -> PreTrainedConfig:
    """The config in `folder`, with `changes` to its fields. Raises `ConfigError` if it is invalid or of no family."""
    from transformers import AutoConfig

    if (folder / ADAPTER_CONFIG).exists():
        raise ConfigError(
            f"{folder} holds a PEFT adapter, such as LoRA's, which an import would lose. Merge it into its model with "
            f"merge_and_unload, and save that to a new folder. To import the model without it, move {ADAPTER_CONFIG}."
        )
    changes = dict(changes or {})
    try:
        content = json.loads((folder / "config.json").read_bytes())
        family = family_of((content | changes)["model_type"])
        fields = with_changes(content := family.text_fields(content), changes)
        if fields.get("per_layer_config"):
            refuse_import("per_layer_config")
        if fields.get("transformers_weights") not in (None, _SINGLE_FILE, INDEX):
            raise ConfigError(
                f"config.json names other weights than {_SINGLE_FILE} in transformers_weights. Load the model in "
                "transformers, and write it to a new folder with save_pretrained."
            )
        config = AutoConfig.for_model(**deepcopy(fields) | {"model_type": family.model_type})
        check_changes(config, content, changes)
        check_one_rotary_base(config, fields)
        return config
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
        files = [name := _SINGLE_FILE]
        try:
            if not (folder / name).exists() and (folder / INDEX).exists():
                name = INDEX
                files = sorted(set(json.loads((folder / INDEX).read_bytes())["weight_map"].values()))
            for name in files:
                with safe_open(folder / name, "pt") as file:
                    shapes = {key: file.get_slice(key).get_shape() for key in file.keys()}  # noqa: SIM118
                self.shapes |= shapes
                self.paths |= {key: folder / name for key, shape in shapes.items() if all(shape)}
        except (OSError, SafetensorError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise ConfigError(
                f"Cannot read {folder / name}: {error}. The weights must be whole safetensors files, as "
                "save_pretrained writes them. It also converts a model that was loaded from pytorch_model.bin."
            ) from None

    def read(self, name: str, index: int | None = None) -> Tensor:
        """A copy of the named tensor, or of one entry of its first dimension, on the CPU."""
        with safe_open(self.paths[name], "pt") as file:  # a file kept open would keep the pages read in memory
            return (file.get_tensor(name) if index is None else file.get_slice(name)[index]).clone()
