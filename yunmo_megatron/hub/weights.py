"""Converting a model's weights along its family's links.

Every tensor is accounted for on both sides, so that none is dropped or left at its random initial value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.checkpoint_files import CheckpointReader, write_checkpoint
from yunmo_megatron.hub.model_files import TensorFiles, write_tensors
from yunmo_megatron.model.families import family_of, links_of
from yunmo_megatron.model.families.links import EMBEDDING, OUTPUT, Link

if TYPE_CHECKING:
    from transformers import PreTrainedConfig


def import_weights(files: TensorFiles, config: PreTrainedConfig, checkpoint: Path) -> torch.dtype:
    """Write a Hugging Face model's weights as a Megatron checkpoint. Each tensor keeps its dtype.

    Args:
        files: The model's safetensors files.
        config: The model's config.
        checkpoint: The folder to create, such as `DIR/release`.

    Returns:
        The embedding's dtype.
    """
    family = family_of(config.model_type)
    links = family.links(config)
    stored_names = {family.canonical_name(name): name for name in files.paths}
    linked_names = {name for link in links for name in link.names}
    if missing := sorted(linked_names - stored_names.keys()):
        raise ConfigError(f"The weights lack {missing[0]}, which config.json calls for. Fetch the model again.")
    embedding = files.read(stored_names[next(link.names[0] for link in links if link.key == EMBEDDING)])
    if embedding.shape != (config.vocab_size, config.hidden_size):
        raise ConfigError(
            f"The embedding has the shape {tuple(embedding.shape)}, and config.json calls for "
            f"{(config.vocab_size, config.hidden_size)}."
        )
    for name in sorted(stored_names.keys() - linked_names):
        # Some files also hold the rotary frequencies, or a copy of a tied embedding. Neither is a weight to train.
        if not (name.endswith("inv_freq") or (name == "lm_head.weight" and torch.equal(files.read(name), embedding))):
            raise ConfigError(
                f"The weights hold {name}, which a {config.model_type} of this config.json does not have."
            )
    dtype = embedding.dtype
    del embedding

    def megatron_tensor(link: Link) -> Tensor:
        try:
            return link.join([files.read(stored_names[name]) for name in link.names])
        except RuntimeError:
            raise ConfigError(f"{link.names[0]} does not have the shape that config.json calls for.") from None

    write_checkpoint(checkpoint, ((link, megatron_tensor(link)) for link in links))
    return dtype


def export_weights(
    checkpoint: Path,
    config: PreTrainedConfig,
    folder: Path,
    dtype: torch.dtype | None,
    shard_bytes: float,
    is_zero_centred: Callable[[str], bool] = lambda key: False,
) -> None:
    """Write a Megatron checkpoint's weights as safetensors files, without the vocabulary's padding.

    Args:
        checkpoint: One step's folder, saved at any parallel layout.
        config: The config of the exported model. Its `dtype` is set here.
        folder: An existing folder for the files.
        dtype: Converts each tensor whose link does not say `keeps_dtype`. None converts nothing.
        shard_bytes: The largest size of a file, in bytes. A larger tensor gets a file to itself.
        is_zero_centred: Whether the tensor of one of Megatron's keys is a norm's scale less one.
    """
    reader, links = CheckpointReader(checkpoint), links_of(config)
    stored_keys = {key for key in reader.shapes if "optimizer." not in key}
    if extra := sorted(stored_keys - {link.key for link in links}):
        raise ConfigError(f"This model cannot be exported: {config.model_type} has no place for {extra[0]}.")
    if missing := sorted({link.key for link in links if link.zeros_if_absent is None} - stored_keys):
        raise ConfigError(f"{checkpoint} lacks {missing[0]}, which its flags call for.")
    config.dtype = dtype or reader.dtypes[EMBEDDING]

    def tensors() -> Iterator[tuple[str, Tensor]]:
        for link in links:
            if link.zeros_if_absent is not None and link.key not in stored_keys:
                tensor = torch.zeros(link.zeros_if_absent)
            else:
                tensor = reader.read(link.key, link.index)
            if link.key in (EMBEDDING, OUTPUT):
                tensor = tensor[: config.vocab_size]
            if is_zero_centred(link.key):
                tensor = (tensor.float() + 1).to(dtype or tensor.dtype)
            if dtype is not None and not link.keeps_dtype:
                tensor = tensor.to(dtype)
            if not tensor.isfinite().all():
                raise ConfigError(f"{link.key} is not finite as {tensor.dtype}. Export with a wider --dtype.")
            yield from link.split(tensor).items()
            for name, shape in link.empty_tensors.items():
                yield name, tensor.new_empty(shape)

    write_tensors(folder, tensors(), shard_bytes)
