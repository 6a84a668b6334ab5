"""The Megatron callback that measures each step, and reports which patches fired."""

import math
import statistics
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from typing import Any, TextIO

import torch
import torch.distributed as dist
from megatron.core.num_microbatches_calculator import get_current_running_global_batch_size
from megatron.core.utils import get_model_config
from megatron.training import get_args
from megatron.training.callbacks import Callback, CallbackContext
from megatron.training.global_vars import get_train_state

from yunmo_megatron.checkpoints.decisions import BadStep
from yunmo_megatron.errors import TrainingError
from yunmo_megatron.gathering import distinct_values
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.layers import CannotEstimate
from yunmo_megatron.model.totals import flops_per_token
from yunmo_megatron.registry import Handle
from yunmo_megatron.training.auxiliary import AuxiliaryFigures
from yunmo_megatron.training.bad_steps import BadSteps
from yunmo_megatron.training.batches import ForwardStep
from yunmo_megatron.training.display import Display, patch_table
from yunmo_megatron.training.firing import backend_in_use, show_fired
from yunmo_megatron.training.metrics import MetricsFile
from yunmo_megatron.training.progress import Progress, learning_rate
from yunmo_megatron.training.records import Record, Recorder
from yunmo_megatron.training.validation_sets import SetLoss, SplitName

_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312, "A800": 312}
"""Dense 16-bit rates from the datasheets. The first name that matches counts."""


class Monitor(Callback):
    """It must come after `progress` among the callbacks.

    Args:
        counter: Knows how many tokens a step had. Without it, every sample is taken to be --seq-length long.
        show_validation: Shows the validation losses on rank 0, in place of a line for each.
    """

    def __init__(
        self,
        handle: Handle,
        display: Display,
        metrics: MetricsFile | None,
        progress: Progress,
        bad_steps: BadSteps,
        counter: ForwardStep | None = None,
        show_validation: Callable[[Sequence[SetLoss], TextIO], None] | None = None,
    ) -> None:
        self.handle, self.display, self.progress, self.counter = handle, display, progress, counter
        self.recorder, self.show_validation = Recorder(metrics), show_validation
        self.bad_steps, self.slow_rank = bad_steps, dict[str, Any]()
        self.first: Mapping[str, Any] | None = None
        self.latest: Mapping[str, Any] = {}
        self.speeds: deque[float] = deque(maxlen=200)
        self.on_gpu = handle.selection.device == "cuda"
        self.shown: dict[str, list[str]] | None = None
        """Each patch's notes in the start-up table, once that has been shown."""
        self.auxiliary: AuxiliaryFigures | None = None
        self.stopped: tuple[str, str | None] | None = None

    def on_data_init_start(self, context: CallbackContext) -> None:
        args = get_args()
        if args.skip_train:
            self._show_patches(context)
            if not (args.eval_iters or args.full_validation):
                self.display.say("--skip-train has nothing to evaluate. Add --eval-iters N, or --full-validation.")

    def on_train_start(self, context: CallbackContext) -> None:
        args, step = get_args(), context.train_state.iteration
        self.geometry = Geometry.of(args, self.handle.selection.model)
        self.auxiliary = AuxiliaryFigures(get_model_config(context.model[0]), self.handle.selection.device)
        card = torch.cuda.get_device_name() if self.on_gpu and args.params_dtype.itemsize == 2 else ""
        self.peak_tflops = next((rate for name, rate in _PEAK_TFLOPS.items() if name in card), None)
        self._show_patches(context)
        if step >= self.progress.last_step:  # later steps in the file are those of later stages
            return
        self.recorder.forget_after(step, self.display.say, in_the_file=bool(args.save or args.load))
        self.display.start(step, self.progress.last_step)

    def on_rollback(self, step: int, manifest: Mapping[str, Any]) -> None:
        self.recorder.forget_after(step, self.display.say)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.began, self.lr = time.perf_counter(), learning_rate(context.optimizer.param_groups)

    def count_routes(self, layer: int, routes: torch.Tensor) -> None:
        if self.auxiliary:
            self.auxiliary.count(layer, routes)

    def on_train_step_end(self, context: CallbackContext) -> None:
        assert self.auxiliary
        args, device, sums = get_args(), "cuda" if self.on_gpu else "cpu", self.auxiliary.sums()
        if self.bad_steps.held_back and self.bad_steps.current:
            return self.on_bad_step(self.bad_steps.current)
        loss = (context.loss_dict or {}).get("lm loss", torch.tensor(-math.inf))  # only the last stage has it
        memory = torch.cuda.max_memory_allocated() / 2**30 if self.on_gpu else 0.0
        shared = torch.tensor([float(loss), memory, self.lr], dtype=torch.float64, device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        loss, memory, lr, *auxiliary = torch.cat([shared, sums]).tolist()
        seconds = time.perf_counter() - self.began

        batch_size = get_current_running_global_batch_size()
        tokens, context_tokens = batch_size * args.seq_length, args.seq_length
        if self.counter and self.counter.tokens:
            tokens, context_tokens = (
                self.counter.tokens * args.data_parallel_size,
                self.counter.attended / self.counter.tokens,
            )
            self.counter.tokens = self.counter.attended = 0
        self.progress.tokens += tokens
        record = self._blank(context.train_state.iteration + 1) | {
            "loss": loss,
            "grad_norm": None if context.grad_norm is None else float(context.grad_norm),
            "lr": lr,
            "tokens_per_second": tokens / seconds,
            "batch_size": batch_size,
            **self.auxiliary.figures(auxiliary),
        }
        if self.peak_tflops:
            with suppress(CannotEstimate):  # the record then has no MFU
                work = flops_per_token(self.geometry, context_tokens) * tokens
                record["mfu"] = work / seconds / (self.peak_tflops * 1e12 * dist.get_world_size())
        if self.on_gpu:
            record["peak_memory_gib"] = memory
        for settings in self.handle.settings.values():
            record |= {
                key: value.item() if torch.is_tensor(value) else value for key, value in settings.metrics.items()
            }
        if self.bad_steps.current:
            record["bad_step"] = _without_step(self.bad_steps.current)
        if self.slow_rank:
            record["slow_rank"], self.slow_rank = self.slow_rank, {}
        return self._publish(record)

    def on_bad_step(self, bad: BadStep) -> None:
        """One that made no update."""
        if self.counter:
            self.counter.tokens = self.counter.attended = 0
        self.recorder.hold(self._blank(bad.step) | {"bad_step": _without_step(bad)})

    def on_slow_rank(self, rank: int, host: str, seconds: float, usual: float) -> None:
        self.slow_rank = {"rank": rank, "host": host, "seconds": seconds, "usual_seconds": usual}
        self.display.say(
            f"Rank {rank} on {host} is steadily slow: it works for {seconds:.3g} s a step, and its peers for "
            f"{usual:.3g} s, so they wait for it. Check its GPU's clocks, its host's load and its data.",
            style="yellow",
        )

    def on_skip(self, step: int) -> None:
        self.display.say(f"Passed over the batch of step {step}.")
        if (bad := self.bad_steps.decisions.get(step)) and bad.passed_over:
            self.on_bad_step(bad)

    def on_evaluated(self, split: SplitName, results: Sequence[SetLoss]) -> None:
        step = get_train_state().iteration
        if self.show_validation and split == "validation":
            if self.display.rank == 0:
                self.show_validation(results, self.display.output)
            return
        for found in results:
            self.display.say(f"{split.capitalize()} loss at step {step}: {found.loss:.4f} on {found.name}")
        if results:
            self.recorder.add(self._blank(step), {split: {found.name: found.loss for found in results}})

    def on_stop(self, reason: str, remedy: str | None) -> None:
        self.stopped = reason, remedy

    def on_train_end(self, context: CallbackContext) -> None:
        self.recorder.flush()
        self.display.stop()
        step, last_step = context.train_state.iteration, self.progress.last_step
        if self.first:
            first, last = self.first, self.latest
            speed = statistics.median(self.speeds) if self.speeds else last["tokens_per_second"]
            memory = f", peak {last['peak_memory_gib']:.1f} GiB" if self.on_gpu else ""
            self.display.say(
                f"Steps {first['step']} to {last['step']}: loss {first['loss']:.4f} -> {last['loss']:.4f}, "
                f"median {speed:,.0f} tokens/s{memory}."
            )
        elif step >= last_step:
            self.display.say(f"Nothing to train: the run is at step {step} of {last_step}.")
        if step < last_step:
            reason, remedy = self.stopped or ("Megatron ended its loop; its output says why", None)
            message, saved = f"Stopped at step {step} of {last_step}: {reason}.", bool(get_args().save)
            message += "" if saved else " Nothing was saved, since there is no --save."
            if remedy:
                raise TrainingError(f"{message} {remedy}")
            self.display.say(message + " The same command continues the run." * saved)

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self.display.say(f"Saved step {context.durable_iteration} to {get_args().save}")

    def _blank(self, step: int) -> Record:
        """The record of a step without an update, which is written only if the step is evaluated."""
        stage = self.progress.stage
        record: Record = {"step": step, **dict.fromkeys(("loss", "grad_norm", "lr", "tokens_per_second"))}
        record["tokens"] = self.progress.tokens
        return record | ({"stage": stage.name, "stage_start": stage.steps_before + 1} if stage.name else {})

    def _publish(self, record: Record) -> None:
        now, samples = time.perf_counter(), get_train_state().consumed_train_samples + record["batch_size"]
        seconds_left = None
        if self.first is None:
            self.first, self.first_ended, self.timed_samples = record, now, 0
            show_fired(self.display, self.handle, distinct_values)
            for name, notes in self._notes().items():
                if late := [note for note in notes if note not in (self.shown or {}).get(name, ())]:
                    self.display.say(f"{name}: {'; '.join(late)}")
        else:  # by samples, whose number a step may change; with evaluations and saves, without the slow first step
            self.speeds.append(record["tokens_per_second"])
            self.timed_samples += record["batch_size"]
            seconds_left = (
                max(0, self.progress.planned_samples - samples) * (now - self.first_ended) / self.timed_samples
            )
        self.latest = record
        self.recorder.hold(record)
        self.display.step(record, seconds_left)

    def _show_patches(self, context: CallbackContext) -> None:
        self.shown = self._notes()
        self.display.say(patch_table(self.handle.selection, self.shown, backend_in_use(self.handle, context.model)))

    def _notes(self) -> dict[str, list[str]]:
        ranks = distinct_values({name: settings.notes for name, settings in self.handle.settings.items()})
        return {name: list(dict.fromkeys(note for notes in ranks for note in notes[name])) for name in ranks[0]}


def _without_step(bad: BadStep) -> dict[str, Any]:
    return {key: value for key, value in asdict(bad).items() if key not in ("step", "command")}
