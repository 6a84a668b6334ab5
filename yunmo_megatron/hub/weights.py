"""Converting a model's weights along its family's links.

Every tensor is accounted for on both sides, so that none is dropped or left at its random initial value.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.checkpoint_files import CheckpointReader, locate, write_checkpoint
from yunmo_megatron.hub.model_files import TensorFiles
from yunmo_megatron.hub.shard_writer import write_tensors
from yunmo_megatron.hub.stored_weights import StoredWeights
from yunmo_megatron.model.families import family_of, links_of
from yunmo_megatron.model.families.links import EMBEDDING, OUTPUT, Link, fusing

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

Track = Callable[[list[Link]], Iterable[Link]]
"""Yields the links in turn, and may show how far the conversion has come."""
_HEAD = "lm_head.weight"
_TIE = "If the embedding serves as the output layer, add --set-config tie_word_embeddings=true"


def import_weights(
    files: TensorFiles,
    config: PreTrainedConfig,
    checkpoint: Path,
    track: Track = iter,
    say: Callable[[str], None] = print,
) -> torch.dtype:
    """Write a Hugging Face model's weights as a Megatron checkpoint. Each keeps its dtype; FP8 gets the embedding's.

    Args:
        files: The model's safetensors files.
        config: The model's config.
        checkpoint: The folder to create, such as `DIR/release`.
        say: Gets a line on each way in which the checkpoint differs from the files.

    Returns:
        The embedding's dtype.
    """
    family = family_of(config.model_type)
    links = family.links(config)
    weights = StoredWeights(files, config)
    linked_names = {name for link in links for name in link.names}
    if missing := sorted(linked_names - weights.places.keys()):
        remedy = _TIE if missing == [_HEAD] else "Fetch the model again."
        raise ConfigError(f"The weights lack {weights.stored_name(missing[0])}, which config.json calls for. {remedy}")
    weights.check_shapes((name for link in links for name in link.names), config)
    embedding = weights.read(next(link.names[0] for link in links if link.key == EMBEDDING))
    unlinked = weights.places.keys() - linked_names
    head = {name for name in unlinked if family.is_of_prediction_head(config, name)}
    vision = set(filter(family.is_of_vision_tower, unlinked))
    for name in sorted(unlinked - head - vision):
        # Some files also hold the rotary frequencies, or a copy of a tied embedding. Neither is a weight to train.
        if name == _HEAD and not torch.equal(weights.read(name), embedding):
            raise ConfigError(
                f"config.json ties {name} to the embedding, but the two differ. To keep both, as transformers does, "
                "add --set-config tie_word_embeddings=false"
            )
        if name != _HEAD and not name.endswith("inv_freq"):
            raise ConfigError(
                f"The weights hold {name}, which a {config.model_type} of this config.json does not have."
            )
    dtype = embedding.dtype
    del embedding
    if head:
        say(f"The head for multi-token prediction is left out: {len(head):,} tensors, such as {min(head)}.")
    if vision:
        say(f"The encoder of images is left out: {len(vision):,} tensors, such as {min(vision)}.")
    if weights.block:
        say(f"The weights in block FP8 are widened to {dtype}.")

    joined = ((link, link.join([weights.read(name, dtype) for name in link.names])) for link in track(links))
    write_checkpoint(checkpoint, joined)
    return dtype


def export_weights(
    checkpoint: Path,
    config: PreTrainedConfig,
    folder: Path,
    dtype: torch.dtype | None,
    shard_bytes: float,
    is_zero_centred: Callable[[str], bool] = lambda key: False,
    track: Track = iter,
    tied: bool = False,
) -> None:
    """Write a Megatron checkpoint's weights as safetensors files, without the vocabulary's padding.

    A head for multi-token prediction serves only training, and is left out.

    Args:
        checkpoint: One step's folder, saved at any parallel layout.
        config: The config of the exported model. Its `dtype` is set here.
        folder: An existing folder for the files.
        dtype: Converts each tensor whose link does not say `keeps_dtype`. None converts nothing.
        shard_bytes: The largest size of a file, in bytes. A larger tensor gets a file to itself.
        is_zero_centred: Whether the tensor of one of Megatron's keys is a norm's scale less one.
        tied: The run's output layer is its embedding. A config that does not tie them gets it under both names.
    """
    reader, links = CheckpointReader(checkpoint), links_of(config)
    stored_keys = {key for key in reader.shapes if "optimizer." not in key and not key.startswith("mtp.")}
    places = [(EMBEDDING, ()) if tied and link.key == OUTPUT else locate(link, stored_keys) for link in links]
    if extra := sorted(stored_keys - {place[0] for place in places if place}):
        raise ConfigError(f"This model cannot be exported: {config.model_type} has no place for {extra[0]}.")
    for link, place in zip(links, places, strict=True):
        if place is None and link.zeros_if_absent is None:
            raise ConfigError(f"{checkpoint} lacks {link.key}, which its flags call for.")
    config.dtype = dtype or reader.dtypes[EMBEDDING]

    def outlined(key: str, leading: tuple[int, ...]) -> Tensor:
        return torch.empty(reader.shapes[key][len(leading) :], dtype=reader.dtypes[key], device="meta")

    def tensors(in_turn: Iterable[Link], read: Callable[..., Tensor]) -> Iterator[tuple[str, Tensor]]:
        for link, place in zip(in_turn, places, strict=True):
            tensor = read(*place) if place else torch.zeros(link.zeros_if_absent or ())
            if link.key in (EMBEDDING, OUTPUT):
                tensor = tensor[: config.vocab_size]
            if not (tensor.is_meta or tensor.isfinite().all()):
                raise ConfigError(f"{link.key} is not finite in {checkpoint}. Export an earlier step.")
            if shift := is_zero_centred(link.key) - link.zero_centred:
                tensor = (tensor.float() + shift).to(dtype or tensor.dtype)
            if dtype is not None and not link.keeps_dtype:
                tensor = tensor.to(dtype)
            if dtype and not (tensor.is_meta or tensor.isfinite().all()):
                raise ConfigError(f"{link.key} is not finite as {tensor.dtype}. Export with a wider --dtype.")
            yield from link.split(tensor).items()
            for name, shape in link.empty_tensors.items():
                yield name, tensor.new_empty(shape)

    fused = family_of(config.model_type).fused_tensors(config)
    outline = dict(fusing(tensors(links, outlined), fused))
    write_tensors(folder, outline, fusing(tensors(track(links), reader.read), fused), shard_bytes)
