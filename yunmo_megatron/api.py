"""`apply`, the way in from Python."""

from collections.abc import Iterable, Mapping
from typing import Any

from yunmo_megatron.config.engine import TrainingEngineConfig
from yunmo_megatron.description import Device
from yunmo_megatron.planning.script import warn_of_unchecked
from yunmo_megatron.registry import Catalog, Handle, Patch, Request, install, resolve


def visible_device() -> Device:
    """Whether this process sees a GPU. Counting devices does not create a CUDA context."""
    import torch

    return "cuda" if torch.cuda.device_count() > 0 else "cpu"


def apply(
    names: str | Iterable[str | Patch] = (),
    engine: TrainingEngineConfig | Mapping[str, Any] | None = None,
    options: Mapping[str, Mapping[str, Any]] | None = None,
    *,
    without: Iterable[str] = (),
    model: Mapping[str, Any] | None = None,
    defaults: bool = True,
) -> Handle:
    """Apply patches to this process, all or nothing. Call it before Megatron parses its flags or builds a model.

    When Megatron then validates its flags, each patch checks them as it does under `yunmo train`.

    Args:
        names: Patch names (a string may hold several, with commas), or `Patch` objects.
        engine: A config, or some of its fields. A config's fields that have their default count as unset.
        options: For each patch name, its options.
        without: Patches to leave off although they would be on, or single changes as `patch.change`.
        model: A recipe's `model` section.
        defaults: False applies only the named patches and what they require.
    """
    chosen = [name for name in names.split(",") if name.strip()] if isinstance(names, str) else list(names)
    if isinstance(engine, TrainingEngineConfig):
        plain = TrainingEngineConfig().to_dict()
        engine = {name: value for name, value in engine.to_dict().items() if value != plain[name]}
    elif engine is not None and not isinstance(engine, Mapping):
        raise TypeError(f"engine must be a TrainingEngineConfig or a mapping, not {type(engine).__name__}")
    request = Request(
        named=[item.name if isinstance(item, Patch) else item for item in chosen],
        excluded=list(without),
        engine=dict(engine or {}),
        options={name: dict(values) for name, values in (options or {}).items()},
        model=dict(model or {}),
        defaults=defaults,
    )
    catalog = Catalog.installed(extra=[item for item in chosen if isinstance(item, Patch)])
    selection = resolve(request, catalog, visible_device)
    warn_of_unchecked(selection)
    return install(selection)
