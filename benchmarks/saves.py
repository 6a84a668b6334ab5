"""How long an asynchronous save of `dense-1b` holds training up, beside a plain save in the same run.

A save's cost is all the time beyond ordinary steps, from its start until its manifest is written. For the asynchronous
one that includes whatever its writing takes from the steps that run meanwhile. Checkpoints go to `$TMPDIR`.
"""

import shutil
import statistics
import tempfile
import time
from argparse import ArgumentParser
from dataclasses import replace
from pathlib import Path

import torch
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_run_config

from benchmarks.datasets import random_dataset
from benchmarks.report import Report, Row
from yunmo_megatron.checkpoints.files import checkpoint_path, read_manifest
from yunmo_megatron.cli.parser import parse_command_line
from yunmo_megatron.cli.training import launch_options, recipe_layers, training_plan
from yunmo_megatron.training import launch

WARM_UP, FIRST_SAVE, NEVER = 2, 6, 1_000


class TwoSaves(Callback):
    """Saves asynchronously, trains until that save is complete, then saves plainly and ends the run."""

    def __init__(self, folder: Path, report: Report) -> None:
        self.folder, self.report, self.rows = folder, report, list[Row]()
        self.starts: dict[int, float] = {}
        self.ends: dict[int, float] = {}
        self.completed_at: float | None = None

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.starts[context.train_state.iteration + 1] = _now()

    def on_train_step_end(self, context: CallbackContext) -> None:
        config, step = get_run_config(), context.train_state.iteration + 1
        self.ends[step] = _now()
        config.checkpoint.save_interval = step if step == FIRST_SAVE else NEVER
        if self.completed_at is not None:
            usual = statistics.median(self.ends[n + 1] - self.ends[n] for n in range(WARM_UP, FIRST_SAVE))
            began, steps = self.ends[FIRST_SAVE], step - FIRST_SAVE
            held_up = self.ends[step] - began - steps * usual
            pause = {"of that, before the next step": self.starts[FIRST_SAVE + 1] - began}
            self._add("asynchronous", FIRST_SAVE, held_up, pause | {"steps meanwhile": steps, "a step, s": usual})
            shutil.rmtree(checkpoint_path(self.folder, FIRST_SAVE))
            config.checkpoint.async_save, config.checkpoint.save_interval, config.train.train_iters = False, step, step
            self.ends[step] = _now()

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        step, self.completed_at = context.durable_iteration, _now()
        if step != FIRST_SAVE:
            self._add("plain", step, self.completed_at - self.ends[step], {})

    def _add(self, kind: str, step: int, held_up: float, more: Row) -> None:
        manifest = read_manifest(checkpoint_path(self.folder, step))
        assert manifest and self.completed_at
        size = sum(entry["bytes"] for entry in manifest["files"].values()) / 2**30
        row = {"save": kind, "GiB": size, "complete after, s": self.completed_at - self.ends[step]}
        self.rows.append(row | {"training held up, s": held_up} | more)
        self.report.keep("saves", self.rows)


def _now() -> float:
    torch.cuda.synchronize()
    return time.perf_counter()


def main() -> None:
    parser = ArgumentParser(description=__doc__)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results here")
    parser.add_argument("--flags", default="--recipe dense-1b", help="those of `yunmo train`")
    options = parser.parse_args()
    report = Report(options.json)
    with tempfile.TemporaryDirectory() as name:
        probe, data = TwoSaves(Path(name, "saved"), report), random_dataset(Path(name, "data"), [65_536] * 8, 256)
        own = f"--train-iters {NEVER} --data-path {data} --save {probe.folder} --async-save --verbose"
        args = parse_command_line(["train", *f"{options.flags} {own}".split()])
        launch.train(training_plan(recipe_layers(args)), replace(launch_options(args), callbacks=lambda _: [probe]))
        for row in probe.rows:
            row["share of plain"] = row["training held up, s"] / probe.rows[-1]["training held up, s"]
        report.add("saves", probe.rows)


if __name__ == "__main__":
    main()
