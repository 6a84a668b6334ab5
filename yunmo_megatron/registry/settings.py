"""What a patch's hooks know about the run, and how they report back."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from yunmo_megatron.description import Options, Run
from yunmo_megatron.registry.changes import Change
from yunmo_megatron.registry.resolve import Selection


class Settings:
    """One patch's view of the run. Every hook of that patch receives the same object."""

    def __init__(self, name: str, selection: Selection) -> None:
        self.name = name
        self.patch = next(patch for patch in selection.patches if patch.name == name)
        self.engine = selection.engine
        self.model = selection.model
        self.device = selection.device
        self.options: Options = selection.options[name]
        self.given: frozenset[str] = selection.given[name]
        """The options that the user set, as opposed to defaults."""
        self.patches: Mapping[str, Options] = selection.options
        """Every patch that is on, with its options."""
        self.switched_off = selection.switched_off.get(name, frozenset())
        """The names of this patch's changes that are not applied."""
        self.run: Run | None = None
        """The run's description. Under a user's script it is None until Megatron validates the script's flags."""
        self.in_force: Sequence[Settings] = (self,)
        """The settings of every patch that is applied in this process."""
        self.notes: list[str] = []
        self.metrics: dict[str, Any] = {}
        """Figures of the latest step, numbers or one-element tensors, for `--metrics` and the writers."""
        self.state: dict[str, Any] = {}
        """For the patch to keep its own things in, until it is undone."""
        self.fired = False
        self.idle: dict[str, str] = {}
        """Changes that stood aside, with the reason."""
        self._ran: set[str] = set()
        self._acted: set[str] = set()
        self._offers: list[object] = []
        self._stores: dict[type, Any] = {}

        def mark_fired(change: str | None = None) -> None:
            """Report that the patch, and its change of that name, did their work."""
            self.fired = True
            if change:
                self._acted.add(change)

        self.mark_fired = _invisible_to_the_compiler(mark_fired)

    def note(self, choice: str) -> None:
        """Record a choice made for the user; it shows in the start-up table."""
        if choice not in self.notes:
            self.notes.append(choice)

    def mark_idle(self, change: str, reason: str) -> None:
        """Report that the change of that name stood aside, and why. The run shows this after its first step."""
        self.idle.setdefault(change, reason)

    def mark_ran(self, change: str) -> None:
        self._ran.add(change)

    def marker(self, change: Change) -> Callable[[], None]:
        """The function that the registry calls whenever `change` runs."""
        name, proof = change.name, change.proof
        return _invisible_to_the_compiler(lambda: self.mark_fired(name) if proof else self.mark_ran(name))

    def fired_changes(self) -> dict[str, bool]:
        """For each named change, whether it has run in this process without only standing aside."""
        fired = self._acted | (self._ran - self.idle.keys())
        return {name: name in fired for name in self.patch.change_names}

    def store[T](self, kind: type[T]) -> T:
        """This patch's one instance of `kind`, which is made without arguments at the first call."""
        if kind not in self._stores:
            self._stores[kind] = kind()
        return self._stores[kind]

    def offer(self, service: object) -> None:
        """Make an object available to other patches, which ask for it by its class. It goes when the patch does."""
        self._offers.append(service)

    def offered[T](self, interface: type[T]) -> list[T]:
        """The instances of `interface` that the patches in force have offered."""
        return [service for other in self.in_force for service in other._offers if isinstance(service, interface)]


def _invisible_to_the_compiler[F: Callable[..., None]](function: F) -> F:
    """What `torch.compiler.assume_constant_result` does: one call while tracing, and no guard or graph break."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function
