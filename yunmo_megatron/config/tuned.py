"""The kernel presets of a running job, which `kernel-presets` keeps and `yunmo tune` reads."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from triton import Config
    from triton.runtime.autotuner import Autotuner


@dataclass
class KernelPresets:
    kernels: dict[str, Any] = field(default_factory=dict)
    """Each kernel's preset, by the kernel's name."""
    chosen: dict[Autotuner, Config | None] = field(default_factory=dict)
    """The configuration that each kernel was last given in place of tuning."""
    autotuned: dict[str, Autotuner] = field(default_factory=dict)
    """The kernels that had no preset."""
