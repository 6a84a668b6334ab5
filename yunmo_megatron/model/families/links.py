"""Links: which of transformers' tensors make up each of Megatron's. One list serves import and export."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

EMBEDDING, OUTPUT = "embedding.word_embeddings.weight", "output_layer.weight"
"""Megatron's keys for the two `[padded vocabulary, hidden]` matrices."""


@dataclass(frozen=True)
class Link:
    """One tensor of Megatron's, and the tensors of transformers whose rows it holds."""

    key: str
    """The tensor's key in Megatron's checkpoint."""
    names: Sequence[str]
    """The names of its parts in the safetensors files."""
    shares: Sequence[int] = (1,)
    """The parts' numbers of rows, as a ratio: `(4, 1, 1)` for Q, K and V with four query heads in a group."""
    blocks: int = 1
    """Megatron interleaves the parts in this many blocks of rows: for Q, K and V, one for each query group."""
    index: tuple[int, ...] = ()
    """Which entry this is, where Megatron stacks a GPT model's layers, a layer's experts, or both, under one key."""
    count: tuple[int, ...] = ()
    """The number of entries in that stack."""
    vector_view: tuple[int, ...] | None = None
    """The shape in transformers, such as `(1, 1, -1, 1)`, of a tensor that Megatron keeps flat."""
    row_order: tuple[int, ...] = ()
    """If set, within each run of this many rows, Megatron's row `i` is transformers' row `row_order[i]`."""
    keeps_dtype: bool = False
    """The tensor needs its precision, so `export-hf --dtype` does not convert it."""
    zero_centred: bool = False
    """The tensor is a norm's scale, and transformers stores it as the offset from one."""
    zeros_if_absent: tuple[int, ...] | None = None
    """If set, a checkpoint may lack the tensor, and fp32 zeros of this shape are exported in its place."""
    empty_tensors: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """Names and shapes of tensors with no elements that transformers expects. They are exported with this one."""

    def join(self, tensors: Sequence[Tensor]) -> Tensor:
        """Megatron's tensor, `[sum of rows, ...]`, from one tensor `[rows, ...]` for each of `names`."""
        if self.row_order:
            return _reordered(tensors[0], torch.tensor(self.row_order))
        if len(tensors) == 1:
            return tensors[0].flatten() if self.vector_view else tensors[0]
        return torch.cat([tensor.unflatten(0, (self.blocks, -1)) for tensor in tensors], 1).flatten(0, 1)

    def split(self, tensor: Tensor) -> dict[str, Tensor]:
        """The inverse of `join`: transformers' tensors by name, from Megatron's `[sum of rows, ...]`."""
        if self.row_order:
            return {self.names[0]: _reordered(tensor, torch.tensor(self.row_order).argsort())}
        if self.vector_view:
            return {self.names[0]: tensor.view(self.vector_view)}
        parts = tensor.unflatten(0, (self.blocks, sum(self.shares), -1)).split(list(self.shares), 1)
        return {name: part.flatten(0, 2).clone() for name, part in zip(self.names, parts, strict=True)}


def _reordered(tensor: Tensor, order: Tensor) -> Tensor:
    return tensor.unflatten(0, (-1, len(order))).index_select(1, order.to(tensor.device)).flatten(0, 1)


def fusing(tensors: Iterable[tuple[str, Tensor]], fused: Iterable[Link]) -> Iterator[tuple[str, Tensor]]:
    """Named tensors as files hold them: the parts of each of `Family.fused_tensors` are joined once all have come."""
    owners, waiting = {name: link for link in fused for name in link.names}, dict[str, Tensor]()
    for name, tensor in tensors:
        if (link := owners.get(name)) is None:
            yield name, tensor
            continue
        waiting[name] = tensor
        if waiting.keys() >= set(link.names):
            yield link.key, link.join([waiting.pop(part) for part in link.names])


def prefixed(key_prefix: str, name_prefix: str, links: Iterable[Link]) -> list[Link]:
    """A submodule's links as its parent sees them, with a prefix on Megatron's keys and one on transformers' names."""
    return [
        replace(
            link,
            key=key_prefix + link.key,
            names=[name_prefix + name for name in link.names],
            empty_tensors={name_prefix + name: shape for name, shape in link.empty_tensors.items()},
        )
        for link in links
    ]


def stacked(index: int, count: int, links: Iterable[Link]) -> list[Link]:
    """The links of layer or expert number `index`, of the `count` that Megatron stacks under the same keys."""
    return [replace(link, index=(index, *link.index), count=(count, *link.count)) for link in links]


def weight_links(**modules: str) -> list[Link]:
    """Links for weights that differ only in their module's name, given as `megatron_name="transformers_name"`."""
    return [Link(f"{key}.weight", [f"{name}.weight"]) for key, name in modules.items()]
