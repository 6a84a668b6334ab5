"""The patches that are installed, ours and third parties' alike."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from importlib import metadata

from yunmo_megatron.errors import ConfigError, PatchError, suggest
from yunmo_megatron.registry.patch import Patch

ENTRY_POINT_GROUP = "yunmo_megatron.patches"
OUR_DISTRIBUTION = "yunmo-megatron"


def patch_name(spelling: str) -> str:
    return spelling.strip().replace("_", "-")


@dataclass
class Catalog:
    patches: dict[str, Patch] = field(default_factory=dict)
    broken: dict[str, str] = field(default_factory=dict)
    """Entry points that did not load, with the reason. They matter only to a run that names them."""
    providers: dict[str, str] = field(default_factory=dict)
    """The distribution that each patch comes from."""

    @classmethod
    def installed(cls, extra: Iterable[Patch] = ()) -> Catalog:
        catalog = cls()
        for entry in metadata.entry_points(group=ENTRY_POINT_GROUP):
            provider = patch_name(entry.dist.name) if entry.dist else entry.value
            try:
                patch = entry.load()
                if not isinstance(patch, Patch):
                    raise TypeError(f"{entry.value} is a {type(patch).__name__}, not a Patch")
                if patch.name != patch_name(entry.name):
                    raise ValueError(f"its Patch is named '{patch.name}'; give the entry point that name")
            except Exception as error:
                if provider == OUR_DISTRIBUTION:
                    raise
                catalog.broken[patch_name(entry.name)] = f"{provider}: {type(error).__name__}: {error}"
            else:
                catalog.add(patch, provider)
        if OUR_DISTRIBUTION not in catalog.providers.values():
            raise PatchError("No patches are registered: install the project with `pip install .` first.")
        for patch in extra:
            catalog.add(patch, "this program")
        return catalog

    def add(self, patch: Patch, provider: str) -> None:
        if self.patches.setdefault(patch.name, patch) is not patch:
            raise PatchError(
                f"Two patches are named '{patch.name}', from {self.providers[patch.name]} and from "
                f"{provider}. Rename or uninstall one."
            )
        self.providers.setdefault(patch.name, provider)

    def __iter__(self) -> Iterator[Patch]:
        return iter(sorted(self.patches.values(), key=lambda patch: (patch.order, patch.name)))

    def __getitem__(self, spelling: str) -> Patch:
        name = patch_name(spelling)
        if name in self.patches:
            return self.patches[name]
        if name in self.broken:
            raise PatchError(f"Patch '{name}' is installed but does not load ({self.broken[name]}).")
        raise ConfigError(f"Unknown patch '{spelling}'. {suggest(name, [*self.patches, *self.broken])}")
