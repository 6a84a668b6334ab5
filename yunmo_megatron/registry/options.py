"""A patch's typed options."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

from yunmo_megatron.errors import ConfigError, suggest

_WORDING = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}


@dataclass(frozen=True)
class Option:
    """One setting of a patch. Its type is its default's: bool, int, float, str, or a tuple of floats."""

    default: Any
    summary: str = ""
    _: KW_ONLY
    choices: tuple[Any, ...] = ()
    minimum: float | None = None
    above: float | None = None
    below: float | None = None
    flags: tuple[str, ...] = ()
    """Command-line flags, without dashes in front, that set this option too; one per item of a tuple."""
    changes_maths: bool = False
    """Whether resuming a checkpoint with another value trains something different."""
    verify: Callable[[Any], object] | None = None
    """Raises ValueError for a value of the right type that is wrong all the same."""

    def convert(self, value: object, label: str) -> Any:
        """`value` in this option's type, or a ConfigError that calls it `label`."""
        if isinstance(self.default, tuple):
            if not isinstance(value, list | tuple) or len(value) != len(self.default):
                raise ConfigError(f"{label} must be a list such as {list(self.default)}, got {value!r}")
            return tuple(self._convert_one(item, float, label) for item in value)
        return self._convert_one(value, type(self.default), label)

    def _convert_one(self, value: Any, kind: Any, label: str) -> Any:
        if kind is float and type(value) is int:
            value = float(value)
        if (kind is float and value != value) or kind is not value.__class__:  # NaN is no number
            raise ConfigError(f"{label} must be {_WORDING[kind]}, got {value!r}")
        if self.choices and value not in self.choices:
            raise ConfigError(f"{label} cannot be {value!r}. {suggest(str(value), map(str, self.choices))}")
        if self.minimum is not None and value < self.minimum:
            raise ConfigError(f"{label} must be at least {self.minimum}, got {value!r}")
        if self.above is not None and value <= self.above:
            raise ConfigError(f"{label} must be above {self.above}, got {value!r}")
        if self.below is not None and value >= self.below:
            raise ConfigError(f"{label} must be below {self.below}, got {value!r}")
        if self.verify is not None:
            try:
                self.verify(value)
            except ValueError as error:
                raise ConfigError(f"{label}: {error}") from None
        return value
