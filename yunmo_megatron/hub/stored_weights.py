"""A model's weights as plain matrices, also from files in block FP8, or with all experts in one tensor."""

from __future__ import annotations

import math
import re
import warnings
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from itertools import product
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.hub.model_files import TensorFiles
from yunmo_megatron.model.families import family_of

if TYPE_CHECKING:
    from transformers import PreTrainedConfig

_SCALES = "_scale_inv"
_EMBEDDING, _HEAD = "model.embed_tokens.weight", "lm_head.weight"
_WRAPPERS = re.compile(r"^(module\.|_orig_mod\.)+|(?<=\.)(_orig_mod|_checkpoint_wrapped_module)\.")
"""What DDP, `torch.compile` and activation checkpointing add to the names in a state dict."""
_STACKED_EXPERTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
"""The `[experts, rows, columns]` tensors of transformers 5, and the matrices among which each shares its rows."""


class _Place(NamedTuple):
    stored_name: str
    shape: tuple[int, ...]
    expert: int | None = None
    part: int = 0
    parts: int = 1


class StoredWeights:
    """The weights in a model's `files`, by the names that its family's links use.

    Attributes:
        places: Where each weight is.
    """

    def __init__(self, files: TensorFiles, config: PreTrainedConfig) -> None:
        self.files, self.block = files, fp8_block(config)
        stored = {name: files.shapes[name] for name in files.paths if not (self.block and name.endswith(_SCALES))}
        self.places = _places(stored, config)
        if config.tie_word_embeddings and _HEAD in self.places:  # a writer may keep either name of a tied weight
            self.places.setdefault(_EMBEDDING, self.places[_HEAD])
        self._shapes = {name: place.shape for name, place in self.places.items()}
        self.fused = {part: link for link in family_of(config.model_type).fused_tensors(config) for part in link.names}
        wholes = {key: self.places.pop(key, None) for key in {link.key for link in self.fused.values()}}
        self.places |= {part: whole for part, link in self.fused.items() if (whole := wholes[link.key])}

    def check_shapes(self, names: Iterable[str], config: PreTrainedConfig) -> None:
        """Raise `ConfigError` unless the weights `names`, which must be all, have the shapes of transformers' model."""
        found = {own: self._shapes[own] for own in dict.fromkeys(map(self.stored_name, names))}
        wanted = {name: place.shape for name, place in _places(_shapes_in_transformers(config), config).items()}
        for name, shape in found.items():
            if [size for size in shape if size > 1] != [size for size in wanted.get(name, shape) if size > 1]:
                raise ConfigError(f"{name} has the shape {shape}, and config.json calls for {wanted[name]}.")
        # transformers renames or joins a few tensors as it loads them.
        renamed = [name for name in found if name not in wanted]
        needed = sum(math.prod(shape) for name, shape in wanted.items() if name not in found and name != _HEAD)
        if renamed and sum(math.prod(found[name]) for name in renamed) != needed:
            raise ConfigError(f"Tensors such as {renamed[0]} do not have the shapes that config.json calls for.")

    def stored_name(self, name: str) -> str:
        """The tensor in which files hold the weight that links call `name`."""
        return self.fused[name].key if name in self.fused else name

    def read(self, name: str, wide: torch.dtype = torch.bfloat16) -> Tensor:
        """The weight, on the CPU: in its stored dtype, or in `wide` if that is FP8."""
        place = self.places[name]
        weight, scales = self.files.read(place.stored_name, place.expert), place.stored_name + _SCALES
        if weight.is_floating_point() and weight.itemsize == 1 and self.block and scales in self.files.paths:
            weight = _widened(name, weight, self.files.read(scales, place.expert), self.block).to(wide)
        elif weight.itemsize == 1 or not weight.is_floating_point() or scales in self.files.paths:
            raise ConfigError(
                f"{place.stored_name} is quantized, as {weight.dtype}. Only block FP8 can be imported, which needs a "
                f"quantization_config in config.json, and beside each FP8 weight its *{_SCALES}."
            )
        if name in self.fused:
            return self.fused[name].split(weight)[name]
        return weight if place.parts == 1 else weight.chunk(place.parts)[place.part]


def _places(shapes: Mapping[str, Sequence[int]], config: PreTrainedConfig) -> dict[str, _Place]:
    """Each weight among tensors of these `shapes`, by the name that links use. Fused tensors stay whole."""
    rename, places = family_of(config.model_type).canonical_name, dict[str, _Place]()
    plain = {stored: _WRAPPERS.sub("", stored) for stored in shapes}
    prefix = "model." * ("embed_tokens.weight" in plain.values())  # saved as the base model, without its output layer
    for stored, shape in shapes.items():
        if stack := re.fullmatch(rf"(.*\.experts)\.({'|'.join(_STACKED_EXPERTS)})", name := prefix + plain[stored]):
            parts = _STACKED_EXPERTS[stack[2]]
            for expert, (index, part) in product(range(shape[0]), enumerate(parts)):
                place = _Place(stored, (shape[1] // len(parts), *shape[2:]), expert, index, len(parts))
                places[rename(f"{stack[1]}.{expert}.{part}.weight")] = place
        else:
            places[rename(name)] = _Place(stored, tuple(shape))
    return places


def _shapes_in_transformers(config: PreTrainedConfig) -> dict[str, Sequence[int]]:
    from transformers import AutoModelForCausalLM

    (config := deepcopy(config)).pad_token_id = None
    options = {"attn_implementation": "eager", "dtype": torch.float32, "trust_remote_code": False}
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):  # about kernels, and it never runs
            model = AutoModelForCausalLM.from_config(config, **options)
    except Exception as error:  # its constructors' errors share no base class
        raise ConfigError(f"transformers cannot build a model of this config.json: {error!r}") from None
    return {name: tensor.shape for name, tensor in model.state_dict().items()}


def fp8_block(config: PreTrainedConfig) -> tuple[int, int] | None:
    """The rows and columns that share a scale; None if nothing is quantized. Refuses any other quantization."""
    match getattr(config, "quantization_config", None):
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
        case other if other:
            raise ConfigError(
                f"This model cannot be imported: it has quantized weights ({other!s:.150}), and only block FP8 can be "
                "widened. Import the model that it was made from."
            )
    return None


def _widened(name: str, weight: Tensor, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """In fp32. The last block of a row or column may be short."""
    needed = tuple(math.ceil(size / side) for size, side in zip(weight.shape, block, strict=False))
    if weight.dim() != 2 or scales.shape != needed or not scales.is_floating_point():
        raise ConfigError(
            f"The scales of {name} are {tuple(scales.shape)} of {scales.dtype}, and the weight_block_size in "
            f"config.json calls for {needed} floating-point numbers."
        )
    wide, by_column = weight.float(), scales.float().repeat_interleave(block[1], 1)[:, : weight.shape[1]]
    for rows, factors in zip(wide.split(block[0]), by_column, strict=True):
        rows *= factors
    return wide
