"""Starting one rank of `yunmo run`: apply the patches, and hand over to a user's script."""

import runpy
import sys
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from yunmo_megatron.config.stages import check_stage
from yunmo_megatron.errors import ConfigError
from yunmo_megatron.planning.flags import set_flags, to_argv
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.planning.script import flags_of_script, plan_of_script, warn_of_unchecked
from yunmo_megatron.registry.manifest import build_manifest
from yunmo_megatron.training.display import patch_table
from yunmo_megatron.training.environment import set_cuda_environment
from yunmo_megatron.training.meeting import world_size
from yunmo_megatron.training.options import LaunchOptions
from yunmo_megatron.training.rank import patched, rank_of_a_job
from yunmo_megatron.training.starting import agree_on_start, manifest_of, take_folder


def run_script(plan: Plan, options: LaunchOptions, script: Path, arguments: Sequence[str]) -> None:
    """The script sees the recipe's Megatron flags, then its own arguments. Its output is left alone."""
    if not script.exists():
        raise ConfigError(f"The script {script} does not exist.")
    warn_of_unchecked(plan.selection)
    typed = plan.flags | flags_of_script(arguments)
    layout_is_known = world_size() == 1 or "tensor-model-parallel-size" in typed
    set_cuda_environment(typed, plan.selection.device, layout_is_known=layout_is_known)
    with rank_of_a_job(plan, options) as this:
        meeting, display = this.meeting, this.display
        meeting.agree(build_manifest(plan.selection))
        sys.argv = [str(script), *to_argv(plan.flags), *arguments]
        sys.path.insert(0, str(script.resolve().parent))
        with patched(plan, display) as (handle, job):
            from yunmo_megatron.training.firing import backend_in_use, show_fired
            from yunmo_megatron.training.supervision import Supervision

            def as_typed() -> dict[str, Any]:
                return build_manifest(plan.selection) | {"megatron": flags_of_script(), "tokenizer": None}

            def begin(args: Namespace) -> None:
                """The script's flags are known only once it has parsed them. From there it starts as `train` does."""
                whole, job.on_flags = plan_of_script(plan, args), lambda args: set_flags(args, whole.chosen)
                check_stage(whole.layers)
                options.check(whole.flags)
                if options.bad_steps.action:  # Megatron's own check would end the run first
                    whole.default("no-check-for-nan-in-loss-and-grad")
                run, lock = whole.describe(world_size()), take_folder(whole, meeting, this.held)
                manifest = manifest_of(whole, None, "run") | {"layers": run.backend.name}
                start = agree_on_start(whole, [manifest, as_typed()], options.allowed_changes, meeting)
                set_flags(args, whole.chosen)
                for note in whole.notes:
                    display.say(note)
                supervision.begin(whole, run, start, manifest, lock)

            supervision = Supervision(this, handle, job)
            job.on_flags, job.manifest, monitor = begin, as_typed, supervision.monitor
            try:
                runpy.run_path(str(script), run_name="__main__")
            finally:
                has_its_own_loop = not (monitor.first or monitor.shown)
                if has_its_own_loop and isinstance(sys.exception(), SystemExit | None):
                    notes = {name: settings.notes for name, settings in handle.settings.items()}
                    display.say(patch_table(plan.selection, notes, backend_in_use(handle)))
                    show_fired(display, handle, lambda report: [report])
