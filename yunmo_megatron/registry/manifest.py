"""A record of what a process runs with, and how two such records differ."""

from __future__ import annotations

import hashlib
import json
from collections.abc import Mapping
from importlib import metadata
from typing import Any

from yunmo_megatron.registry.resolve import Selection

MANIFEST_FORMAT = "yunmo-manifest-v1"
PACKAGES = (
    "yunmo-megatron",
    "megatron-core",
    "torch",
    "triton",
    "flash-linear-attention",
    "fla-core",
    "liger-kernel",
    "emerging-optimizers",
    "transformer-engine",
    "apex",
)


def package_versions(*extra: str) -> dict[str, str]:
    """The installed ones among the packages that bear on a run."""
    versions = {}
    for package in sorted({*PACKAGES, *extra}):
        try:
            versions[package] = metadata.version(package)
        except metadata.PackageNotFoundError:
            continue
    return versions


def build_manifest(selection: Selection) -> dict[str, Any]:
    """The patches, settings and package versions in force, as plain JSON data."""
    supported = [package for patch in selection.patches for package in patch.supports]
    manifest = {
        "format": MANIFEST_FORMAT,
        "patches": selection.options,
        "engine": selection.engine.to_dict(),
        "model": selection.model.to_dict(),
        "packages": package_versions(*supported, *selection.providers.values()),
    }
    if selection.switched_off:
        manifest["switched_off"] = {name: sorted(changes) for name, changes in selection.switched_off.items()}
    return json.loads(json.dumps(manifest))


def digest(manifest: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def differences(first: Mapping[str, Any], second: Mapping[str, Any]) -> dict[str, tuple[str, str]]:
    """Dotted keys whose values differ, with each side's value in words."""

    def words(side: Mapping[str, Any], key: str) -> str:
        if key not in side:
            return "absent"
        return "on" if isinstance(side[key], Mapping) else json.dumps(side[key])

    found = {}
    for key in sorted({*first, *second}):
        if isinstance(first.get(key), Mapping) and isinstance(second.get(key), Mapping):
            found.update({f"{key}.{k}": pair for k, pair in differences(first[key], second[key]).items()})
        elif words(first, key) != words(second, key):
            found[key] = words(first, key), words(second, key)
    return found
