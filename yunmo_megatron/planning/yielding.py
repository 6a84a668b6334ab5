"""Patches that the user did not name follow the flags: a default steps aside for a flag that it cannot serve."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from yunmo_megatron.description import Run
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.checks import needed_features, patch_problems
from yunmo_megatron.registry import Catalog, Patch, Request, Selection, resolve

Describe = Callable[[Selection], Run]


def fit_to_flags(
    request: Request, selection: Selection, catalog: Catalog, describe: Describe, *, adds: bool
) -> Selection:
    """`selection`, as resolved from `request`, without the defaults that stand in the flags' way.

    Args:
        adds: Whether to switch on a patch that the flags cannot do without, if only one provides what they need.
    """
    try:
        run = describe(selection)
    except ConfigError:  # the checks will report it
        return selection
    named = set(request.named)
    for feature, flag in needed_features(run).items() if adds else ():
        providers = [patch.name for patch in catalog if feature in patch.provides]
        if len(providers) == 1 and providers[0] not in request.excluded:
            with suppress(ConfigError):
                wider = replace(request, named=[*request.named, *providers])
                widened = resolve(wider, catalog, lambda: run.device)
                reasons = {**widened.reasons, **selection.reasons, providers[0]: flag}
                request, selection = wider, replace(widened, reasons=reasons)
    for patch, choose in [(own, hook) for own in selection.patches for hook in own.choosers]:
        with suppress(ConfigError):
            given = request.options.get(patch.name, {})
            chosen = choose(describe(selection), selection.options[patch.name], patch.name in named)
            if chosen and not chosen.keys() & given.keys():
                wider = replace(request, options={**request.options, patch.name: {**given, **chosen}})
                request, selection = (
                    wider,
                    replace(resolve(wider, catalog, lambda: run.device), reasons=selection.reasons),
                )
    for patch in reversed(selection.patches):  # a patch comes after those that it requires
        with suppress(ConfigError):  # another patch, or a setting, needs this one
            run = describe(selection)
            if not (_is_only_a_default(patch, request) and (problems := list(patch.problems(run)))):
                continue
            narrower = replace(request, excluded=[*request.excluded, patch.name])
            without = resolve(narrower, catalog, lambda run=run: run.device)  # type: ignore[misc]
            before = patch_problems(run, selection.patches, catalog)
            if set(patch_problems(describe(without), without.patches, catalog)) < set(before):
                why = problems[0].partition(". ")[0].removesuffix(".")
                request, selection = (
                    narrower,
                    replace(
                        without,
                        reasons={name: selection.reasons.get(name, reason) for name, reason in without.reasons.items()},
                        stepped_aside={**selection.stepped_aside, patch.name: f"{why}. {patch.without_it}".strip()},
                    ),
                )
    return selection


def _is_only_a_default(patch: Patch, request: Request) -> bool:
    settings = (*patch.engine_defaults, *patch.engine_off)
    asked_for = patch.name in (*request.named, *request.allowed) or any(key in request.engine for key in settings)
    return not (asked_for or patch.changes_maths or request.options.get(patch.name))
