"""The description of a run whose flags a user's script parses, under `yunmo run` or `apply`."""

import logging
import sys
from argparse import Namespace
from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import dropwhile

from yunmo_megatron.config.recipe import Recipe, command_line_recipe
from yunmo_megatron.description import Device
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.batch_sizes import schedule_flags
from yunmo_megatron.planning.checks import check_run
from yunmo_megatron.planning.describe import describe
from yunmo_megatron.planning.flags import Flags, flags_of_namespace, is_megatron_flag, normalize, untyped_flags
from yunmo_megatron.planning.options import move_flags_to_options
from yunmo_megatron.planning.plan import Plan, make_plan
from yunmo_megatron.registry import Selection, Settings


def typed_flags() -> set[str]:
    """The names of the flags on this process's command line."""
    return {word[2:].partition("=")[0].replace("_", "-") for word in sys.argv[1:] if word.startswith("--")}


def flags_of_script(arguments: Sequence[str] | None = None) -> Flags:
    """The Megatron flags on a user's script's command line, by default this process's."""
    words = list(dropwhile(lambda word: not word.startswith("--"), sys.argv if arguments is None else arguments))
    given = command_line_recipe([], [], [], words).megatron
    return {
        flag: normalize(flag, value) for flag, value in given.items() if is_megatron_flag(flag) and flag != "yaml-cfg"
    }


def plan_of_script(plan: Plan, args: Namespace) -> Plan:
    """The plan that `train` would make of the recipes in `plan` and the script's own flags.

    Args:
        args: What Megatron's parser gave, before Megatron validates it.
    """
    typed = flags_of_script()
    folders = {flag: getattr(args, flag) for flag in ("save", "load")}  # a script may add to the typed ones
    flags = untyped_flags(args, typed) | typed | {flag: folder and str(folder) for flag, folder in folders.items()}
    layers = [*plan.layers, Recipe(megatron=flags)]
    whole = make_plan(layers, lambda: plan.selection.device, own_script=True, catalog=plan.catalog)
    whole.chosen |= schedule_flags(whole.flags)
    return whole


def plan_before_script(layers: Sequence[Recipe], arguments: Sequence[str], device: Callable[[], Device]) -> Plan:
    """The plan of these recipes, less the default patches that step aside for the script's `arguments`."""
    plan = make_plan(layers, device, own_script=True)
    try:
        typed = Recipe(megatron=flags_of_script(arguments))
        aside = make_plan([*layers, typed], lambda: plan.selection.device, own_script=True).selection.stepped_aside
    except ConfigError:  # it is reported once the script has parsed its flags
        return plan
    off = Recipe(switches=dict.fromkeys(aside, "off"))
    plan = make_plan([*layers, off], lambda: plan.selection.device, own_script=True)
    plan.selection = replace(plan.selection, stepped_aside=aside)
    return plan


def warn_of_unchecked(selection: Selection) -> None:
    """Name the patches whose checks will not run, since no patch shows them the script's flags."""
    unchecked = [patch.name for patch in selection.patches if patch.checks]
    if unchecked and "script-checks" not in selection.features:
        logging.getLogger(__name__).warning(
            f"WARNING: without the patch 'compat', a script's flags are not checked for: {', '.join(unchecked)}."
        )


def describe_script(args: Namespace, in_force: Sequence[Settings]) -> list[str]:
    """Describe and check the run, and give the description to every patch. Returns notices for the user.

    Args:
        args: What Megatron's parser gave, before Megatron validates it.
        in_force: The settings of the patches that are applied.
    """
    flags = flags_of_namespace(args, typed_flags())
    for settings in in_force:
        given = {name: settings.options[name] for name in settings.given}
        move_flags_to_options(settings.patch, flags, given, {})
        settings.options = {**settings.options, **given}
    patches, latest = [settings.patch for settings in in_force], in_force[-1]
    run = describe(
        flags,
        Namespace(**vars(args)),
        patches,
        options={settings.name: settings.options for settings in in_force},
        engine=latest.engine,
        model=latest.model,
        device=in_force[0].device,
        world=getattr(args, "world_size", None),
        own_script=True,
    )
    notices = check_run(run, patches)
    for settings in in_force:
        settings.run = run
    return notices
