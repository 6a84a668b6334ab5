"""Reporting what the patches really did: which fired, which of their changes stood aside, and on whose layers."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from torch import nn

from yunmo_megatron.description import Backend
from yunmo_megatron.gathering import distinct_values
from yunmo_megatron.registry import Handle
from yunmo_megatron.registry.resolve import NAMED
from yunmo_megatron.training.display import Display


class _Report(NamedTuple):
    """One rank's, by the patch's name."""

    patches: dict[str, bool]
    changes: dict[str, dict[str, bool]]
    idle: dict[str, dict[str, str]]


def backend_in_use(handle: Handle, model_chunks: Sequence[nn.Module] = ()) -> Backend | None:
    """The run's backend; unless a script or a spec has built the other kind of layers, whatever the flags said."""
    backend = next((settings.run.backend for settings in handle.settings.values() if settings.run), None)
    if not model_chunks:
        return backend
    kinds = {base.__module__ for chunk in model_chunks for module in chunk.modules() for base in type(module).__mro__}
    uses_te = any(distinct_values(any(name.startswith("transformer_engine.") for name in kinds)))
    if backend is not None and backend.uses_te == uses_te:
        return backend
    return Backend("transformer_engine" if uses_te else "local", "the model's layer spec")


def show_fired(display: Display, handle: Handle, gather: Callable[[_Report], list[_Report]]) -> None:
    """A pipeline stage may hold no layer that a patch is for, so firing on one of the ranks of `gather` is enough."""
    idle = {name: settings.idle for name, settings in handle.settings.items()}
    reports = gather(_Report(handle.report(), handle.report_changes(), idle))
    unfired = [name for name in handle.settings if not any(report.patches[name] for report in reports)]
    display.say(f"Fired: {', '.join(name for name in handle.settings if name not in unfired) or 'none'}")
    if unfired:
        display.say(f"Not fired: {', '.join(unfired)}")
    for name in handle.settings:
        reasons = {change: reason for report in reports for change, reason in report.idle[name].items()}
        for change, reason in reasons.items():
            partly = any(report.changes[name].get(change) for report in reports)
            display.say(f"{'Partly idle' if partly else 'Idle'}: {name}.{change} ({reason})")
        if name in unfired and handle.selection.reasons[name] == NAMED:
            display.say(
                f"WARNING: patch '{name}' was asked for, but never fired on any rank, so it has no effect. This "
                f"model or layout never runs what it changes: see `yunmo explain {name}`.",
                style="bold red",
            )
