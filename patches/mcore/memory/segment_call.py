"""The interface between mixers that go by segments, and a checkpoint that runs their whole layer by those segments."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, ClassVar

from torch import nn

from yunmo_megatron import ConfigError
from yunmo_megatron.memory.scan import Tensors
from yunmo_megatron.sequence import Documents, Segment

_REMEDY = "Add --set activation-checkpointing.by_segments=false."


class Segmenter:
    """Offered by a patch whose mixers go by segments. Their `forward` must take a `SegmentCall`."""

    revisits: ClassVar[bool] = False
    """Whether a segment that ends inside a document is `Piece.revisited`."""

    def segments(self, mixer: nn.Module, documents: Documents | None, tokens: int) -> list[Segment]:
        """The segments that this mixer recomputes in its backward pass; empty if it runs whole.

        Args:
            tokens: The length of the mixer's input on this rank.
        """
        raise NotImplementedError


@dataclass
class SegmentCall:
    """An argument of a mixer's `forward`, which says that the input is one segment of a longer sequence."""

    KEYWORD: ClassVar[str] = "segment_call"
    whole: Documents
    """The whole sequence's documents; one document if it is not packed."""
    segment: Segment
    carried: Tensors
    """What the mixer handed on from the segment before."""
    shared: dict[object, Any] = field(default_factory=dict)
    """The same for all calls on this sequence, for what the mixer keeps outside autograd."""
    handed_on: Tensors = ()
    """For the mixer to set."""
    accepted: bool = False

    def accept(self, documents: Documents | None) -> None:
        """For the mixer to call, with the documents that its layer has passed to it."""
        bounds = documents.bounds if documents else (0, self.whole.total)
        if self.accepted or self.whole.bounds != bounds:
            raise ConfigError(f"A layer calls its mixer twice, or changes the documents. {_REMEDY}")
        self.accepted = True

    @contextmanager
    def passed_to(self, mixer: nn.Module) -> Iterator[None]:
        """Add this argument to the mixer's calls. One that ignored it would take the segment for a whole sequence."""

        def add_argument(_: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            return args, kwargs | {self.KEYWORD: self}

        with mixer.register_forward_pre_hook(add_argument, with_kwargs=True):
            yield
        if not self.accepted:
            raise ConfigError(f"Something has replaced the forward pass of {type(mixer).__name__}. {_REMEDY}")
