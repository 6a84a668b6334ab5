"""Telling a mixer, from outside its layer, that its input is one segment of a longer sequence."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from yunmo_megatron import ConfigError
from yunmo_megatron.memory.scan import Tensors
from yunmo_megatron.sequence import Documents, Segment

_thread = threading.local()
_REMEDY = "Add --set activation-checkpointing.by_segments=false."


@dataclass
class Turn:
    """One segment's way through one mixer."""

    mixer: Any
    whole: Documents
    """The sequence: its documents, or itself as one."""
    segment: Segment
    carried: Tensors
    handed_on: Tensors = ()
    """For the mixer to set."""
    taken: bool = False


@contextmanager
def offering(turn: Turn) -> Iterator[None]:
    """A mixer that missed its turn would take the segment for a whole sequence, so that is an error."""
    outer, _thread.turn = getattr(_thread, "turn", None), turn
    try:
        yield
    finally:
        _thread.turn = outer
    if not turn.taken:
        raise ConfigError(f"Something has replaced the forward pass of {type(turn.mixer).__name__}. {_REMEDY}")


def take_turn(mixer: Any, documents: Documents | None) -> Turn | None:
    """None if the mixer's input is a whole sequence."""
    turn: Turn | None = getattr(_thread, "turn", None)
    if turn is None:
        return None
    bounds = documents.bounds if documents else (0, turn.whole.total)
    if turn.mixer is not mixer or turn.taken or turn.whole.bounds != bounds:
        raise ConfigError(f"A layer calls its mixer twice, calls another, or changes the documents. {_REMEDY}")
    turn.taken = True
    return turn
