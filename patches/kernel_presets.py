"""Give FLA's kernels settings tuned for this card, in place of minutes of autotuning at start-up."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from yunmo_megatron import Option, Patch, Settings
from yunmo_patches import FLA

patch = Patch(
    "kernel-presets",
    default=True,
    device="cuda",
    order=5,
    supports=FLA | {"triton": ">=3.6"},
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
    settings.state.update(kernels=kernels, autotuned={})
    settings.note(source)
    yield


@patch.wrap(f"{_AUTOTUNER}.prune_configs", proof=False)
def offer_only_the_preset(original: Callable[..., Any], settings: Settings, self: Any, kwargs: dict[str, Any]) -> Any:
    from yunmo_patches.mcore.platform.presets import nearest_config

    name, offered = self.base_fn.__name__, original(self, kwargs)
    if not self.base_fn.__module__.startswith("fla."):
        return offered
    self.yunmo_preset = nearest_config(settings.state["kernels"].get(name), offered)
    if self.yunmo_preset is None:
        settings.state["autotuned"][name] = self
        settings.note(f"autotuned {name}")
        return offered
    settings.mark_fired()
    return [self.yunmo_preset]


@patch.wrap(f"{_AUTOTUNER}._bench", proof=False)
def do_not_time_the_preset(
    original: Callable[..., Any], settings: Settings, self: Any, *args: Any, config: Any, **meta: Any
) -> Any:
    if config is getattr(self, "yunmo_preset", None):
        return [0.0, 0.0, 0.0]
    return original(self, *args, config=config, **meta)
