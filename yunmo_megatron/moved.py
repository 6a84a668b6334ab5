"""Modules that have moved since a release stay importable under their released names."""

import sys
from collections.abc import Sequence
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType

MOVED_MODULES = {
    "yunmo_megatron.hub.from_config": "yunmo_megatron.model.families",
    "yunmo_megatron.hub.links": "yunmo_megatron.model.families",
    "yunmo_megatron.hub.to_config": "yunmo_megatron.model.families",
    "yunmo_megatron.training.checkpoints": "yunmo_megatron.checkpoints.files",
    "yunmo_megatron.training.dataset": "yunmo_megatron.planning.dataset",
    "yunmo_megatron.training.defaults": "yunmo_megatron.planning.defaults",
    "yunmo_megatron.training.flag_kinds": "yunmo_megatron.planning.review",
    "yunmo_megatron.training.flags": "yunmo_megatron.planning.flags",
    "yunmo_megatron.training.footprint": "yunmo_megatron.planning.footprint",
    "yunmo_megatron.training.geometry": "yunmo_megatron.model.geometry",
    "yunmo_megatron.training.layout": "yunmo_megatron.planning.layout",
    "yunmo_megatron.training.plan": "yunmo_megatron.planning.plan",
    "yunmo_megatron.training.remedies": "yunmo_megatron.planning.remedies",
    "yunmo_megatron.training.resume": "yunmo_megatron.checkpoints.resume",
    "yunmo_megatron.training.traffic": "yunmo_megatron.planning.traffic",
    "yunmo_patches.support": "yunmo_patches.mcore",
    "yunmo_patches.support.arguments": "yunmo_megatron.planning.script",
    "yunmo_patches.support.attention_segments": "yunmo_patches.mcore.attention.segments",
    "yunmo_patches.support.bucket_order": "yunmo_patches.mcore.bucket_order",
    "yunmo_patches.support.context_parallel": "yunmo_patches.mcore.attention.context_parallel",
    "yunmo_patches.support.core_attention": "yunmo_patches.mcore.attention.core",
    "yunmo_patches.support.cpu_device": "yunmo_patches.mcore.platform.cpu_device",
    "yunmo_patches.support.experts": "yunmo_patches.mcore.feed_forward.experts",
    "yunmo_patches.support.head_clip": "yunmo_patches.mcore.optimizer.head_clip",
    "yunmo_patches.support.hooks": "yunmo_patches.mcore.guard",
    "yunmo_patches.support.hybrid_spec": "yunmo_patches.mcore.hybrid_spec",
    "yunmo_patches.support.kda_mixer": "yunmo_patches.mcore.kda",
    "yunmo_patches.support.loss": "yunmo_patches.mcore.loss",
    "yunmo_patches.support.mla": "yunmo_patches.mcore.attention.mla",
    "yunmo_patches.support.mlp": "yunmo_patches.mcore.feed_forward.swiglu",
    "yunmo_patches.support.muon": "yunmo_patches.mcore.optimizer.muon",
    "yunmo_patches.support.muon_arguments": "yunmo_patches.checks.muon_flags",
    "yunmo_patches.support.packing": "yunmo_patches.mcore.packing",
    "yunmo_patches.support.presets": "yunmo_patches.mcore.platform.presets",
    "yunmo_patches.support.recompute": "yunmo_patches.mcore.memory.recompute",
    "yunmo_patches.support.rotary": "yunmo_patches.mcore.attention.rotary",
    "yunmo_patches.support.segmented_layers": "yunmo_patches.mcore.memory.segmented_layers",
    "yunmo_patches.support.turns": "yunmo_patches.mcore.memory.segment_call",
    "yunmo_patches.support.weight_gradient": "yunmo_patches.mcore.platform.weight_gradient",
    "yunmo_patches.support.without_te": "yunmo_patches.mcore.platform.libraries",
}
"""A released name, and the module that it is today."""


class MovedModuleFinder(MetaPathFinder, Loader):
    """Makes a released name import as the very same object as today's name."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in MOVED_MODULES else None

    def exec_module(self, module: ModuleType) -> None:
        sys.modules[module.__name__] = import_module(MOVED_MODULES[module.__name__])
