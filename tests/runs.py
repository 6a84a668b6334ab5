"""Whole training runs, through the command line's own entry point."""

import functools
import os
import shlex
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.ranks import launch
from yunmo_megatron.checkpoints.files import latest_checkpoint
from yunmo_megatron.cli import main
from yunmo_megatron.hub.checkpoint_files import CheckpointReader
from yunmo_megatron.training.metrics import read_metrics

SMALL = "--seq-length 96 --micro-batch-size 2 --global-batch-size 4"
TP, PP, CP, EP = (f"--{kind}-parallel-size" for kind in ("tensor-model", "pipeline-model", "context", "expert-model"))


@dataclass
class Run:
    statuses: list
    output: str
    records: list
    log: str

    @property
    def losses(self):
        return [record["loss"] for record in self.records]

    def assert_losses_match(self, other, tolerance):
        assert self.losses and self.losses == pytest.approx(other.losses, rel=tolerance)
        norms = [[record["grad_norm"] for record in run.records] for run in (self, other)]
        assert norms[0] == pytest.approx(norms[1], rel=10 * tolerance)


def _main(argv, prepare):
    os.environ["LOCAL_RANK"] = "0"  # no rank waits its turn to report an error
    if prepare:
        prepare()
    return main(argv[int(os.environ["RANK"])] if isinstance(argv[0], list) else argv)


def yunmo(command, world=1, *, prepare=None, gpu=False, environment=None, timeout=300):
    """A command, or one for each rank. `prepare` runs first in each rank."""
    argv = shlex.split(command) if isinstance(command, str) else [shlex.split(own) for own in command]
    return launch(_main, world, argv, prepare, gpu=gpu, environment=environment, timeout=timeout)


def train(arguments, world=1, *, succeeds=True, metrics=None, **options):
    with tempfile.TemporaryDirectory() as folder:
        metrics = metrics or Path(folder) / "metrics.jsonl"
        statuses, output = yunmo(f"train --metrics {metrics} --log-dir {folder} {arguments}", world, **options)
        log = "".join(path.read_text() for path in sorted(Path(folder).glob("*.log")))
        run = Run(statuses, output, read_metrics(metrics) if metrics.exists() else [], log)
    assert (statuses == [0] * world) == succeeds, f"{statuses}\n{output[-6000:]}"
    return run


def install(source, site):
    offline = ["--quiet", "--no-deps", "--no-build-isolation", "--no-index", "--target", site]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, source], check=True)


def tensors(folder, prefix="", vocabulary=257):
    """The tensors of a folder's latest checkpoint, whole, whatever the layout was."""
    reader = CheckpointReader(latest_checkpoint(Path(folder)))
    found = {key.removeprefix(prefix): reader.read(key) for key in reader.shapes if key.startswith(prefix)}
    assert found
    # The vocabulary's padding depends on the layout.
    return {
        key: value[:vocabulary] if key.endswith(("word_embeddings.weight", "output_layer.weight")) else value
        for key, value in found.items()
    }


def gradients(arguments, start, world=1, **options):
    """The first step's run and every gradient: with no momentum yet, Adam's first moment is a multiple of it."""
    with tempfile.TemporaryDirectory() as folder:
        run = train(
            f"{arguments} --load {start} --finetune --train-iters 1 --clip-grad 1e9 --save {folder}", world, **options
        )
        return run, tensors(folder, "optimizer.state.exp_avg.")


cached_train, cached_gradients = functools.cache(train), functools.cache(gradients)
"""For the runs that several tests compare with."""
