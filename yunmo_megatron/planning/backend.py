"""Whose layers a run uses. This is the only place that decides it."""

from collections.abc import Iterable, Iterator, Mapping
from importlib.util import find_spec
from typing import Any

from yunmo_megatron.description import Backend, Device
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.layers import LAYER_KINDS
from yunmo_megatron.planning.flags import Flags
from yunmo_megatron.planning.review import te_flags
from yunmo_megatron.registry import Patch


def unserved_flags(flags: Mapping[str, Any], patches: Iterable[Patch]) -> Flags:
    """The flags that are left to Megatron, since none of these patches takes them over."""
    served = {flag for patch in patches for flag in patch.serves}
    return {flag: value for flag, value in flags.items() if flag not in served}


def choose_backend(flags: Flags, geometry: Geometry) -> Backend:
    """Ours, whatever is installed, unless the user asks for Transformer Engine's or for what only they can do."""
    asked = flags.get("transformer-impl")
    if asked:
        return Backend("local" if asked == "local" else "transformer_engine", f"--transformer-impl {asked}")
    if needs := _needing_te(flags, geometry):
        return Backend("transformer_engine", ", ".join(needs))
    return Backend("local", "default")


def backend_problems(backend: Backend, flags: Flags, geometry: Geometry, device: Device) -> Iterator[str]:
    needs = ", ".join(_needing_te(flags, geometry))
    if not backend.uses_te:
        if needs:
            yield f"{needs} needs Transformer Engine's layers. Drop that, or drop --transformer-impl local."
    elif device == "cpu":
        yield f"{needs or backend.reason} needs Transformer Engine's layers, and those need a GPU. Drop that on CPU."
    elif find_spec("transformer_engine") is None:
        yield (
            f"{needs or backend.reason} needs Transformer Engine, which is not installed. On a machine with a GPU, "
            "install it (the extra [te]; see docs/installing.md). Otherwise drop that."
        )


def _needing_te(flags: Flags, geometry: Geometry) -> list[str]:
    kinds = {symbol: LAYER_KINDS[symbol] for symbol in geometry.symbols if symbol in LAYER_KINDS}
    return [
        *(f"--{flag}" for flag in te_flags(flags) if flag != "transformer-impl"),
        *(f"the layer {symbol} ({kind.name})" for symbol, kind in kinds.items() if kind.needs_te),
    ]
