"""What a run computed, as the pieces that its ranks held, and how those are put back together."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from yunmo_megatron.verification.results import Kind


class Key(NamedTuple):
    step: int
    """Counted from 1. The master weights before the first step are an "update" of step 0."""
    kind: Kind
    name: str


@dataclass(frozen=True)
class Piece:
    """A rank's part of a tensor. Pieces overlap where ranks hold copies."""

    shape: tuple[int, ...]
    """The whole tensor's."""
    where: tuple[slice | Tensor, ...]
    """`whole[where]` is shaped like `values`."""
    values: Tensor
    held: Tensor | None = None
    """Which of `values` count, if not all do: a distributed optimizer cuts weights anywhere."""

    def laid_over(self, whole: Tensor) -> Tensor:
        """`whole[where]`, with the values of this piece where it has them."""
        values = self.values.to(whole.dtype)
        return values if self.held is None else values.where(self.held, whole[self.where])


@dataclass
class Recording:
    pieces: dict[Key, list[Piece]] = field(default_factory=dict)
    """On one rank, the keys are in the order of computation."""
    unfired: dict[str, str] = field(default_factory=dict)
    """Each `patch.change` that fired on no rank, with the reason if it gave one."""
    unmatched: dict[str, str] = field(default_factory=dict)
    """For a reference, which then makes no step: each weight that it and the job do not have alike, and how."""

    def has_update(self, step: int) -> bool:
        """A run ends before the update of a step whose gradient is not finite."""
        return any(key[:2] == (step, "update") for key in self.pieces)

    def whole(self, key: Key) -> Tensor:
        return assemble(self.pieces[key])

    def weights_before(self, step: int, name: str) -> Tensor:
        """The master weight from which a step starts; the model's own where no optimizer holds one."""
        keys = Key(step, "weight", name), Key(step - 1, "update", name)
        return assemble([piece for key in keys for piece in self.pieces.get(key, ())])


def assemble(pieces: Sequence[Piece]) -> Tensor:
    """The whole tensor in fp32. Later pieces win, and what none holds is 0."""
    whole = torch.zeros(pieces[0].shape)
    for piece in pieces:
        whole[piece.where] = piece.laid_over(whole)
    return whole


def fitted(tensor: Tensor, shape: Sequence[int], filler: Tensor | None = None) -> Tensor:
    """`tensor` cut or padded to `shape`, with zeros or `filler`. The vocabulary's padding depends on the layout."""
    if tuple(tensor.shape) == tuple(shape):
        return tensor
    result = tensor.new_zeros(shape) if filler is None else filler.clone()
    common = tuple(slice(min(sizes)) for sizes in zip(tensor.shape, shape, strict=True))
    result[common] = tensor[common]
    return result


def deviations(pieces: Iterable[Piece], expected: Tensor, absent: Tensor) -> Tensor:
    """For each entry of `expected`, how far the worst of its copies is from it. `absent` stands in where none is."""
    worst, covered = torch.zeros_like(expected), torch.zeros_like(expected, dtype=torch.bool)
    for piece in pieces:
        away = (piece.laid_over(expected) - expected[piece.where]).abs()
        worst[piece.where] = torch.maximum(worst[piece.where], away)
        covered[piece.where] |= True if piece.held is None else piece.held
    return worst.where(covered, (absent - expected).abs())
