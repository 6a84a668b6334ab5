"""Give FLA's kernels settings tuned for this card, in place of minutes of autotuning at start-up."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_megatron.config.tuned import KernelPresets
from yunmo_patches import FLA

if TYPE_CHECKING:
    from triton import Config
    from triton.runtime.autotuner import Autotuner

patch = Patch(
    "kernel-presets",
    default=True,
    device="cuda",
    order=5,
    supports=FLA,
    options={
        "file": Option("", "Presets to lay over those shipped and those that `yunmo tune` keeps for this card"),
        "retune": Option(False, "Ignore all presets and autotune, as `yunmo tune` does"),
    },
)
# On Triton's own class: FLA's preset mechanism misses some kernels, which then retune at each new length.
_AUTOTUNER = "triton.runtime.autotuner:Autotuner"


@patch.setup
def load_presets(settings: Settings) -> Iterator[None]:
    from yunmo_patches.mcore.platform.presets import find_presets

    source, kernels = ("retuning", {}) if settings.options["retune"] else find_presets(settings.options["file"])
    settings.store(KernelPresets).kernels = kernels
    settings.note(source)
    yield


@patch.wrap(f"{_AUTOTUNER}.prune_configs", proof=False, name="use_presets")
def offer_only_the_preset(
    original: Callable[..., Any], settings: Settings, self: Autotuner, kwargs: dict[str, Any]
) -> Any:
    from yunmo_patches.mcore.platform.presets import nearest_config

    name, offered = self.base_fn.__name__, original(self, kwargs)
    if not self.base_fn.__module__.startswith("fla."):
        return offered
    presets = settings.store(KernelPresets)
    presets.chosen[self] = preset = nearest_config(presets.kernels.get(name), offered)
    if preset is None:
        presets.autotuned[name] = self
        settings.note(f"autotuned {name}")
        return offered
    settings.mark_fired("use_presets")
    return [preset]


@patch.wrap(f"{_AUTOTUNER}._bench", proof=False, name="use_presets")
def do_not_time_the_preset(
    original: Callable[..., Any], settings: Settings, self: Autotuner, *args: object, config: Config, **meta: object
) -> Any:
    if config is settings.store(KernelPresets).chosen.get(self):
        return [0.0, 0.0, 0.0]
    return original(self, *args, config=config, **meta)
