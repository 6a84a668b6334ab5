"""Starting one rank of `yunmo train`: agree with the others, apply the patches, and hand over to Megatron."""

import os
import sys
import time

from yunmo_megatron.config.lengths import parse_lengths
from yunmo_megatron.planning.dataset import choose_data
from yunmo_megatron.planning.defaults import choose_flags, require_a_device
from yunmo_megatron.planning.flags import to_argv
from yunmo_megatron.planning.plan import Plan
from yunmo_megatron.training.environment import set_cuda_environment
from yunmo_megatron.training.meeting import rank, world_size
from yunmo_megatron.training.options import AUDIT_INTERVAL, LaunchOptions
from yunmo_megatron.training.rank import RunFailed, patched, rank_of_a_job
from yunmo_megatron.training.script import run_script
from yunmo_megatron.training.signals import announce_sigterm, save_on_interrupt
from yunmo_megatron.training.starting import agree_on_start, manifest_of, take_folder

__all__ = ["AUDIT_INTERVAL", "LaunchOptions", "RunFailed", "run_script", "train"]


def train(plan: Plan, options: LaunchOptions) -> None:
    require_a_device(plan)
    options.check(plan.flags)
    tokenizer = choose_data(plan)
    choose_flags(plan)
    run = plan.describe(world_size())
    manifest = manifest_of(plan, tokenizer, "train") | {"layers": run.backend.name}
    set_cuda_environment(plan.flags, run.device, layout_is_known=True)
    with rank_of_a_job(plan, options) as this:
        meeting, display = this.meeting, this.display
        lock = take_folder(plan, meeting, this.held)
        start = agree_on_start(plan, [manifest], options.allowed_changes, meeting)
        if not options.verbose:
            name = meeting.from_rank_zero("log name", f"{time.strftime('%Y%m%d-%H%M%S')}-{os.getpid()}")
            display.capture(options.log_dir, name)
        for note in plan.notes:
            display.say(note)
        sys.argv = ["yunmo", *to_argv(plan.final_flags)]
        announce = display.fail if rank() == 0 else lambda message: None
        save_on_interrupt(lambda: announce("Interrupted, without saving."), saves="save" in plan.flags)
        if rank() == 0 and "exit-signal-handler" not in plan.final_flags:
            this.held.enter_context(announce_sigterm(lambda: announce("Stopped by SIGTERM, without saving.")))
        with patched(plan, display, run) as (handle, job):
            from yunmo_megatron.training.pretrain import configure, pretrain
            from yunmo_megatron.training.supervision import Supervision

            lengths = parse_lengths(plan.selection.options.get("rotary-variable-seq", {}).get("lengths", ""))
            config, forward_step = configure(plan, lengths)
            Supervision(this, handle, job, forward_step).begin(plan, run, start, manifest, lock)
            pretrain(config, forward_step, meeting.store)
            if options.finish:
                display.say(options.finish(handle))
