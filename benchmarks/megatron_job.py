"""A job on Megatron: `yunmo train`, with a callback that times and profiles."""

import shlex
import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext

from benchmarks.jobs import Job, Result
from yunmo_megatron.cli.parser import parse_command_line
from yunmo_megatron.cli.training import launch_options, recipe_layers, training_plan
from yunmo_megatron.planning.footprint import estimate
from yunmo_megatron.planning.stage import stages_of
from yunmo_megatron.registry import Handle
from yunmo_megatron.training import launch
from yunmo_megatron.training.metrics import read_metrics


class Clock(Callback):
    """A step lasts from the end of the one before to its own, so that logging and data loading count."""

    def __init__(self, job: Job, wait_for_turn: Callable[[], object]) -> None:
        self.job, self.wait_for_turn, self.ends, self.optimizer_ms = job, wait_for_turn, list[float](), list[float]()
        self.kernel_ms: Counter[str] = Counter()

    def on_setup_start(self, context: CallbackContext) -> None:
        self.wait_for_turn()

    def on_train_start(self, context: CallbackContext) -> None:
        step = context.optimizer.step

        def timed_step() -> Any:
            self.events = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            self.events[0].record()
            result = step()
            self.events[1].record()
            return result

        context.optimizer.step = timed_step
        self.ends.append(time.perf_counter())

    def on_train_step_end(self, context: CallbackContext) -> None:
        torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        done, timed = len(self.ends) - 1, self.job.warm_up + self.job.steps
        if self.job.warm_up < done <= timed:
            self.optimizer_ms.append(self.events[0].elapsed_time(self.events[1]))
        if self.job.profile and done == timed:
            self.profiler = torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA])
            self.profiler.start()
        elif done > timed:
            self.profiler.stop()
            for event in self.profiler.events():
                if event.device_type.name == "CUDA":
                    self.kernel_ms[event.name[:200]] += event.device_time / 1e3


class PeerCheck(Callback):
    """A peer that fell back to slower layers, or ran our kernels, would make every ratio meaningless."""

    def __init__(self, handle: Handle) -> None:
        self.handle = handle

    def on_train_end(self, context: CallbackContext) -> None:
        modules = [module for chunk in context.model for module in chunk.modules()]
        linears = [
            module for module in modules if type(module).__name__.startswith("TE") and hasattr(module, "fp8_meta")
        ]
        ours = {type(module).__name__ for module in modules if type(module).__module__.startswith("yunmo_")}
        assert linears and ours <= {"_NoRotary"}, (
            f"the peer has {len(linears)} of Transformer Engine's layers, and {ours}"
        )
        rules = [module.gated_delta_rule for module in modules if hasattr(module, "gdn_backend")]
        assert not any(rule.__module__.startswith("yunmo_") for rule in rules), "FLA's GDN needs Triton 3.7.1 on Hopper"
        assert any(linear.fp8 for linear in linears) == bool(get_args().fp8)
        assert set(self.handle.report()) <= {"compat", "kernel-presets", "attention-init"}


def run(job: Job, folder: Path, wait_for_turn: Callable[[], object]) -> tuple[list[float], int, Result]:
    steps, clock = job.warm_up + job.steps + job.profile, Clock(job, wait_for_turn)
    own = f"--train-iters {steps} --metrics {folder}/metrics --log-dir {folder}"
    args = parse_command_line(["train", *shlex.split(f"{own} {job.arguments}")])
    plan = training_plan(recipe_layers(args))
    launch.train(
        plan, replace(launch_options(args), callbacks=lambda handle: [clock, *[PeerCheck(handle)] * job.is_peer])
    )
    records, flags = read_metrics(folder / "metrics"), plan.flags
    tokens = flags["seq-length"] * flags.get("global-batch-size", flags["micro-batch-size"])
    timed = records[job.warm_up : job.warm_up + job.steps]
    extras = {
        "GFLOP/token": statistics.median(r.get("mfu", 0) * 989e3 / r["tokens_per_second"] for r in timed),
        "optimizer, ms": statistics.median(clock.optimizer_ms),
        "records": records,
        "kernels": dict(clock.kernel_ms.most_common()),
        "output": (folder / "output").read_text().splitlines(),
    }
    if not job.is_peer:
        planned = estimate(stages_of(plan.describe(1), plan.selection.patches))
        extras |= {"planned device GiB": planned.device_gib, "planned host GiB": planned.host_gib}
    return clock.ends, tokens, extras
