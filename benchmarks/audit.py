"""What the audit costs a rank of `dense-1b`, beside that model's step.

One rank has no peer to compare with, so its run skips the audit. This times the work that a rank of a larger job does,
on the real model and with real collectives, though over a group of one.
"""

import statistics
import tempfile
import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext

from benchmarks.datasets import random_dataset
from benchmarks.report import Report, Row, arguments
from yunmo_megatron.cli.parser import parse_command_line
from yunmo_megatron.cli.training import launch_options, recipe_layers, training_plan
from yunmo_megatron.training import launch
from yunmo_megatron.training.audit import BatchLedger
from yunmo_megatron.training.checksums import any_rank, differ, tensor_checksums
from yunmo_megatron.training.metrics import read_metrics


class Probe(Callback):
    def on_train_end(self, context: CallbackContext) -> None:
        args, weights = get_args(), [weight for chunk in context.model for weight in chunk.parameters()]
        device, tokens = weights[0].device, torch.randint(1 << 16, (args.micro_batch_size, args.seq_length))
        batch = {"tokens": tokens, "labels": tokens.clone(), "loss_mask": torch.ones(tokens.shape)}

        def batches() -> None:
            ledger = BatchLedger()
            for _ in range(args.global_batch_size // args.micro_batch_size):
                ledger.record(self, batch)
            any_rank(differ(ledger.bounds().to(device), [dist.group.WORLD] * 2).any())

        def replicas() -> None:
            sums = tensor_checksums(weights, device)
            any_rank(differ(torch.stack([sums, -sums]), [dist.group.WORLD]).any())

        self.tokens = args.global_batch_size * args.seq_length
        self.batches_ms, self.replicas_ms = _median_ms(batches), _median_ms(replicas)


def _median_ms(work: Callable[[], None]) -> float:
    """`work` must end by waiting for the device."""
    seconds = []
    for _ in range(11):
        began = time.perf_counter()
        work()
        seconds.append(time.perf_counter() - began)
    return 1e3 * statistics.median(seconds)


def measure(flags: str) -> Row:
    probe = Probe()
    with tempfile.TemporaryDirectory() as folder:
        data = random_dataset(Path(folder, "data"), [65_536] * 8, 256)
        own = f"--train-iters 5 --data-path {data} --metrics {folder}/metrics --verbose"
        args = parse_command_line(["train", *f"{flags} {own}".split()])
        launch.train(training_plan(recipe_layers(args)), replace(launch_options(args), callbacks=lambda _: [probe]))
        speed = statistics.median(record["tokens_per_second"] for record in read_metrics(Path(folder, "metrics"))[2:])
    step_ms = 1e3 * probe.tokens / speed
    return {
        "step, ms": step_ms,
        "batches, ms a step": probe.batches_ms,
        "replicas, ms each time": probe.replicas_ms,
        "percent of a step": 100 * (probe.batches_ms + probe.replicas_ms / launch.AUDIT_INTERVAL) / step_ms,
    }


if __name__ == "__main__":
    Report(arguments(__doc__).json).add("dense-1b", [measure("--recipe dense-1b")])
