"""From what the user asked for to the patches that are on. Pure: nothing is imported or changed."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from yunmo_megatron.config.engine import TrainingEngineConfig
from yunmo_megatron.config.model import ModelGeometry
from yunmo_megatron.description import Device, Feature
from yunmo_megatron.errors import ConfigError, suggest
from yunmo_megatron.registry.catalog import Catalog, patch_name
from yunmo_megatron.registry.patch import Patch

NAMED = "named"


@dataclass(kw_only=True)
class Request:
    """What the user asked for."""

    named: list[str] = field(default_factory=list)
    excluded: list[str] = field(default_factory=list)
    """Patches to leave off, or single changes as `patch.change`."""
    allowed: list[str] = field(default_factory=list)
    """Patches to treat as defaults: on if the device suits them."""
    engine: dict[str, Any] = field(default_factory=dict)
    """Only the fields that were set."""
    options: dict[str, dict[str, Any]] = field(default_factory=dict)
    model: dict[str, Any] = field(default_factory=dict)
    defaults: bool = True


@dataclass(frozen=True, kw_only=True)
class Selection:
    """The patches that are on, and their complete settings."""

    patches: tuple[Patch, ...]
    """In the order of application."""
    reasons: Mapping[str, str]
    """Why each is on."""
    options: Mapping[str, Mapping[str, Any]]
    given: Mapping[str, frozenset[str]]
    """The names of the options that the user set."""
    engine: TrainingEngineConfig
    model: ModelGeometry
    device: Device
    providers: Mapping[str, str]
    """The distribution that each patch comes from."""
    switched_off: Mapping[str, frozenset[str]] = field(default_factory=dict)
    """For a patch that is on, the names of its changes that are left out."""
    stepped_aside: Mapping[str, str] = field(default_factory=dict)
    """Default patches that are off because of a flag, each with the reason and the cost."""

    @property
    def features(self) -> frozenset[Feature]:
        return frozenset(feature for patch in self.patches for feature in patch.provides)

    def __contains__(self, name: str) -> bool:
        return name in self.reasons


def resolve(request: Request, catalog: Catalog, visible_device: Callable[[], Device]) -> Selection:
    """Choose the patches and complete their settings.

    Looking for a GPU takes seconds, so `visible_device` is called only once everything else has passed.
    """
    excluded = {patch_name(name) for name in request.excluded if "." not in name}
    off = [catalog[name] for name in sorted(excluded - catalog.broken.keys())]
    reasons = {catalog[name].name: NAMED for name in request.named}
    if both := sorted(excluded & reasons.keys()):
        raise ConfigError(f"Patch '{both[0]}' is switched both on and off. Drop one of the two.")
    options = {catalog[name].name: _options(catalog[name], given) for name, given in request.options.items()}
    model = _build(ModelGeometry, request.model, "model")
    allowed = {catalog[name].name for name in request.allowed}

    def candidates(device: Device | None) -> list[Patch]:
        return [
            patch
            for patch in catalog
            if patch.name not in excluded
            and patch.device == device
            and (patch.name in allowed or (patch.default and request.defaults))
        ]

    explicit = dict(request.engine)
    for patch in off:
        explicit.update(patch.engine_off)
    for patch in candidates(None):
        reasons.setdefault(patch.name, "default")
    _settle(reasons, explicit, excluded, catalog, request.defaults)

    device = "cpu" if any(catalog[name].device == "cpu" for name in reasons) else visible_device()
    for patch in candidates(device):
        reasons.setdefault(patch.name, "a GPU is visible" if device == "cuda" else "no GPU is visible")
    engine = _settle(reasons, explicit, excluded, catalog, request.defaults)

    chosen = tuple(patch for patch in catalog if patch.name in reasons)
    for patch in chosen:
        if patch.device not in (None, device):
            raise ConfigError(f"Patch '{patch.name}' needs a GPU, and this run is on CPU. Leave it off.")
    if idle := [name for name, given in options.items() if given and name not in {*reasons, *excluded}]:
        raise ConfigError(f"Options are set for '{idle[0]}', which is off. Add --patch {idle[0]}.")
    for key, value in model.to_dict().items():
        serving = [patch.name for patch in catalog if key in patch.model_keys]
        if value != getattr(ModelGeometry, key) and not reasons.keys() & set(serving):
            raise ConfigError(f"model.{key} needs the patch '{serving[0]}', which is off.")
    return Selection(
        patches=chosen,
        reasons={patch.name: reasons[patch.name] for patch in chosen},
        options={
            patch.name: {key: option.default for key, option in patch.options.items()} | options.get(patch.name, {})
            for patch in chosen
        },
        given={patch.name: frozenset(options.get(patch.name, ())) for patch in chosen},
        engine=engine,
        model=model,
        device=device,
        providers={patch.name: catalog.providers[patch.name] for patch in chosen},
        switched_off=_switched_off(request.excluded, catalog),
    )


def _switched_off(excluded: list[str], catalog: Catalog) -> dict[str, frozenset[str]]:
    changes: dict[str, frozenset[str]] = {}
    for spelling in (name for name in excluded if "." in name):
        name, _, change = spelling.replace("-", "_").partition(".")
        patch = catalog[name]
        if change not in patch.change_names:
            raise ConfigError(f"Patch '{patch.name}' has no change '{change}'. {suggest(change, patch.change_names)}")
        changes[patch.name] = changes.get(patch.name, frozenset()) | {change}
    return changes


def _settle(
    reasons: dict[str, str], explicit: dict[str, Any], excluded: set[str], catalog: Catalog, defaults: bool
) -> TrainingEngineConfig:
    """Add to `reasons` the patches that others require or that the engine config asks for. Returns that config."""
    while True:
        count = len(reasons)
        for patch in [catalog[name] for name in reasons]:
            for needed in patch.requires:
                if needed in excluded:
                    raise ConfigError(f"Patch '{patch.name}' requires '{needed}', which is switched off.")
                reasons.setdefault(catalog[needed].name, f"required by {patch.name}")
        fields = dict(explicit)
        for patch in [catalog[name] for name in reasons]:
            fields = {**patch.engine_defaults, **patch.engine_requires, **fields}
            _check_engine_allows(patch, fields)
        engine = _build(TrainingEngineConfig, fields, "engine")
        for patch in catalog:
            if defaults and patch.enabled_by and patch.name not in excluded and patch.enabled_by(engine):
                reasons.setdefault(patch.name, "engine config")
        if len(reasons) == count:
            break
    for patch in [catalog[name] for name in reasons]:
        if patch.enabled_by and not patch.enabled_by(engine):
            raise ConfigError(f"Patch '{patch.name}' is on ({reasons[patch.name]}), but the engine rules it out.")
        if rivals := [name for name in patch.conflicts if name in reasons]:
            raise ConfigError(
                f"Patch '{patch.name}' conflicts with '{rivals[0]}' ({reasons[rivals[0]]}). "
                "Switch one off with --no-patch."
            )
    return engine


def _check_engine_allows(patch: Patch, fields: Mapping[str, Any]) -> None:
    against = [key for key, value in patch.engine_requires.items() if fields[key] != value]
    switch = patch.switch or ""
    if switch in fields and fields[switch] == patch.engine_off[switch]:
        against.insert(0, switch)
    if against:
        raise ConfigError(
            f"Patch '{patch.name}' cannot work with engine.{against[0]}={str(fields[against[0]]).lower()}. "
            f"Remove that setting, or use --no-patch {patch.name}."
        )


def _options(patch: Patch, given: Mapping[str, Any]) -> dict[str, Any]:
    converted = {}
    for spelling, value in given.items():
        key = spelling.replace("-", "_")
        if key not in patch.options:
            raise ConfigError(f"Patch '{patch.name}' has no option '{spelling}'. {suggest(key, patch.options)}")
        converted[key] = patch.options[key].convert(value, f"{patch.name}.{key}")
    return converted


def _build[T: (TrainingEngineConfig, ModelGeometry)](kind: type[T], given: Mapping[str, Any], section: str) -> T:
    known = kind().to_dict()
    for key in given:
        if key not in known:
            raise ConfigError(f"Unknown setting '{section}.{key}'. {suggest(key, known)}")
    try:
        return kind(**given)
    except (TypeError, ValueError) as error:
        raise ConfigError(f"{section}.{error}") from None
