"""What a patch's hooks are told, and how they answer."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from yunmo_megatron.registry.resolve import Selection


class Settings:
    """One patch's view of the run. Every hook of that patch receives the same object."""

    def __init__(self, name: str, selection: Selection) -> None:
        self.name = name
        self.engine = selection.engine
        self.model = selection.model
        self.device = selection.device
        self.options: Mapping[str, Any] = selection.options[name]
        self.given: frozenset[str] = selection.given[name]
        """The options that the user set, as opposed to defaults."""
        self.patches: Mapping[str, Mapping[str, Any]] = selection.options
        """Every patch that is on, with its options."""
        self.notes: list[str] = []
        self.metrics: dict[str, Any] = {}
        """Figures of the latest step, numbers or one-element tensors, for `--metrics` and the writers."""
        self.state: dict[str, Any] = {}
        """For the patch to keep things in, until it is undone."""
        self.fired = False
        self.mark_fired = self._marker()

    def note(self, choice: str) -> None:
        """Record a choice made for the user; it shows in the start-up table."""
        if choice not in self.notes:
            self.notes.append(choice)

    def _marker(self) -> Callable[[], None]:
        def mark_fired() -> None:
            self.fired = True

        # What `torch.compiler.assume_constant_result` sets: the compiler makes the call once, while tracing,
        # and leaves no guard, side effect or graph break behind.
        mark_fired._dynamo_marked_constant = True  # type: ignore[attr-defined]
        return mark_fired
