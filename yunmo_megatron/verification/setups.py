"""A set-up: all that decides one training run, as a value from which simpler ones can be made."""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from yunmo_megatron.config.engine import TrainingEngineConfig
from yunmo_megatron.config.model import ModelGeometry
from yunmo_megatron.config.recipe import Recipe
from yunmo_megatron.description import Device, Options, Run
from yunmo_megatron.model.mesh import AXIS_FLAGS, Mesh
from yunmo_megatron.planning.flags import Flags, to_namespace
from yunmo_megatron.planning.plan import Plan, make_plan
from yunmo_megatron.planning.review import unmet_flags
from yunmo_megatron.registry import Catalog, Patch

UNEVEN_STAGES = (
    *("decoder-first-pipeline-num-layers", "decoder-last-pipeline-num-layers", "pipeline-model-parallel-layout"),
    *("account-for-embedding-in-pipeline-split", "account-for-loss-in-pipeline-split", "mtp-standalone"),
)
VIRTUAL_STAGES = (
    *("num-layers-per-virtual-pipeline-stage", "num-virtual-stages-per-pipeline-rank"),
    *("microbatch-group-size-per-virtual-pipeline-stage", "no-overlap-p2p-communication"),
)
FLAGS_OF_AXES = {
    "tensor": (AXIS_FLAGS["tensor"], "sequence-parallel"),
    "pipeline": (AXIS_FLAGS["pipeline"], *UNEVEN_STAGES, *VIRTUAL_STAGES),
    "context": (AXIS_FLAGS["context"], "cp-comm-type", "hierarchical-context-parallel-sizes"),
    "expert": (AXIS_FLAGS["expert"],),
    "data": ("num-distributed-optimizer-instances",),
}
"""For each parallel axis, the flags that mean nothing without it."""
_ANY_RATE = 1e-3


@dataclass(frozen=True)
class Script:
    """A user's training script, and those of its arguments that are not Megatron's."""

    path: Path
    arguments: tuple[str, ...] = ()


@dataclass(frozen=True, kw_only=True)
class Setup:
    flags: Flags
    patches: Mapping[str, Options]
    """Those that are on, each with the options that were set. All others are off."""
    switched_off: frozenset[str]
    """Changes that are left out, as `patch.change`."""
    engine: Mapping[str, Any]
    model: Mapping[str, Any]
    device: Device
    replicas: int
    """Data-parallel ranks; there are more if expert parallelism needs them."""
    script: Script | None = None
    extra_patches: tuple[Patch, ...] = ()
    """Patches that are not installed."""

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached: an installed patch may hold functions that cannot be pickled."""
        return {field.name: getattr(self, field.name) for field in fields(self)}

    @classmethod
    def of(cls, plan: Plan, world: int | None, script: Script | None, extra_patches: tuple[Patch, ...]) -> Setup:
        """The plan's run on `world` ranks; by default on the fewest that it needs."""
        selection = plan.selection

        def changed(values: Mapping[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
            return {key: value for key, value in values.items() if value != defaults[key]}

        return cls(
            flags=dict(plan.flags),
            patches={
                name: {key: options[key] for key in sorted(selection.given[name])}
                for name, options in selection.options.items()
            },
            switched_off=frozenset(f"{name}.{one}" for name, off in selection.switched_off.items() for one in off),
            engine=changed(selection.engine.to_dict(), TrainingEngineConfig().to_dict()),
            model=changed(selection.model.to_dict(), ModelGeometry().to_dict()),
            device=selection.device,
            replicas=plan.describe(world).mesh.data,
            script=script,
            extra_patches=extra_patches,
        )

    @cached_property
    def catalog(self) -> Catalog:
        return Catalog.installed(self.extra_patches)

    @property
    def world(self) -> int:
        mesh = Mesh.of(to_namespace(self.flags))
        return math.lcm(mesh.ranks_per_replica * self.replicas, mesh.smallest_world)

    @cached_property
    def run(self) -> Run:
        """Its description, not yet checked."""
        return self.plan(checked=False).describe(self.world)

    def recipe(self) -> Recipe:
        catalog = self.catalog
        off = [patch for patch in catalog if patch.name not in self.patches]
        unused = {key for patch in off for key in (*patch.engine_off, *patch.engine_defaults)}
        recipe = Recipe(
            megatron=dict(self.flags),
            engine={key: value for key, value in self.engine.items() if key not in unused},
            model=dict(self.model),
            options={name: dict(options) for name, options in self.patches.items()},
        )
        recipe.switches.update((patch.name, "on" if patch.name in self.patches else "off") for patch in catalog)
        recipe.switches.update((change, "off") for change in self.switched_off)
        return recipe

    def plan(self, *, checked: bool = True) -> Plan:
        """Raises `ConfigError` if it cannot run."""
        return make_plan(
            [self.recipe()],
            lambda: self.device,
            lambda plan: plan.check(self.world) if checked else None,
            own_script=self.script is not None,
            catalog=self.catalog,
        )

    def with_flags(self, changes: Mapping[str, Any]) -> Setup:
        """None takes a flag out, and with it the flags of execution that cannot do without it."""
        flags = {flag: value for flag, value in (self.flags | dict(changes)).items() if value is not None}
        unmet_before = set(unmet_flags(self.flags))
        while unmet := set(unmet_flags(flags)) - unmet_before:
            flags = {flag: value for flag, value in flags.items() if flag not in unmet}
        return replace(self, flags=flags)

    def without_patches(self, names: Collection[str]) -> Setup:
        leaving = [patch for patch in self.catalog if patch.name in names and patch.name in self.patches]
        flags: Flags = {flag: None for patch in leaving for flag in patch.serves}
        if any("optimizer" in patch.provides for patch in leaving):  # it had taken --lr as an option
            flags["lr"] = max(_ANY_RATE, self.flags.get("min-lr", 0))
        return replace(
            self.with_flags(flags),
            patches={name: options for name, options in self.patches.items() if name not in names},
            switched_off=frozenset(change for change in self.switched_off if change.partition(".")[0] not in names),
        )

    def without_axis(self, axis: str) -> Setup:
        """On fewer ranks, with the same batches."""
        flags: Flags = dict.fromkeys(FLAGS_OF_AXES[axis])
        if axis in ("tensor", "expert"):
            flags["expert-tensor-parallel-size"] = None
        if axis == "pipeline" and (pattern := self.flags.get("hybrid-layer-pattern")):
            flags["hybrid-layer-pattern"] = pattern.replace("|", "")
        rest = self.without_patches([patch.name for patch in self.catalog if patch.tensor_axes and axis == "tensor"])
        return replace(rest.with_flags(flags), replicas=1 if axis == "data" else self.replicas)

    @property
    def axes(self) -> dict[str, int]:
        """The size of each parallel axis that is in use."""
        sizes = {axis: getattr(self.run.mesh, axis) for axis in FLAGS_OF_AXES}
        return {axis: size for axis, size in sizes.items() if size > 1}
