"""The Megatron callback that measures each step, and reports which patches fired."""

import math
import statistics
import time
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import torch
import torch.distributed as dist
from megatron.training import get_args, get_tensorboard_writer, get_wandb_writer
from megatron.training.callbacks import Callback, CallbackContext

from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.layers import CannotEstimate
from yunmo_megatron.model.totals import flops_per_token
from yunmo_megatron.registry import Handle
from yunmo_megatron.training.batches import ForwardStep
from yunmo_megatron.training.display import Display, patch_table
from yunmo_megatron.training.firing import backend_in_use, from_all_ranks, show_fired
from yunmo_megatron.training.metrics import MetricsFile

_PEAK_TFLOPS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "H800": 989, "A100": 312, "A800": 312}
"""Dense 16-bit rates from the datasheets. The first name that matches counts."""


class Monitor(Callback):
    def __init__(
        self, handle: Handle, display: Display, metrics: MetricsFile | None, counter: ForwardStep | None = None
    ) -> None:
        """`counter` knows how many tokens a step had. Without it, every sample is taken to be --seq-length long."""
        self.handle, self.display, self.metrics, self.counter = handle, display, metrics, counter
        self.first: Mapping[str, Any] | None = None
        self.latest: Mapping[str, Any] = {}
        self.speeds: deque[float] = deque(maxlen=200)
        self.on_gpu = handle.selection.device == "cuda"

    def on_train_start(self, context: CallbackContext) -> None:
        args, step = get_args(), context.train_state.iteration
        self.geometry = Geometry.of(args, self.handle.selection.model)
        card = torch.cuda.get_device_name() if self.on_gpu and args.params_dtype.itemsize == 2 else ""
        self.peak_tflops = next((rate for name, rate in _PEAK_TFLOPS.items() if name in card), None)
        self.shown = self._notes()
        self.display.say(patch_table(self.handle.selection, self.shown, backend_in_use(self.handle, context.model)))
        if self.metrics and (args.save or args.load) and (kept := self.metrics.forget_after(step)):
            self.display.say(f"{self.metrics.path} had steps after {step}, which this run does anew. A copy is {kept}.")
        if step and (writer := get_tensorboard_writer()):
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            writer.file_writer.add_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))
        self.last_step = args.train_iters or args.train_samples // args.global_batch_size
        self.display.start(step, self.last_step)

    def on_train_step_start(self, context: CallbackContext) -> None:
        self.began = time.perf_counter()
        rates = [float(group["lr"]) for group in context.optimizer.param_groups if group.get("default_config", True)]
        self.lr = max(rates, default=0.0)

    def on_train_step_end(self, context: CallbackContext) -> None:
        args, device = get_args(), "cuda" if self.on_gpu else "cpu"
        loss = (context.loss_dict or {}).get("lm loss", torch.tensor(-math.inf))  # only the last stage has it
        memory = torch.cuda.max_memory_allocated() / 2**30 if self.on_gpu else 0.0
        shared = torch.tensor([float(loss), memory, self.lr], dtype=torch.float64, device=device)
        dist.all_reduce(shared, dist.ReduceOp.MAX)
        loss, memory, lr = shared.tolist()
        seconds = time.perf_counter() - self.began

        tokens, context_tokens = args.global_batch_size * args.seq_length, args.seq_length
        if self.counter and self.counter.tokens:
            tokens, context_tokens = (
                self.counter.tokens * args.data_parallel_size,
                self.counter.attended / self.counter.tokens,
            )
            self.counter.tokens = self.counter.attended = 0
        record: dict[str, Any] = {
            "step": context.train_state.iteration + 1,
            "loss": loss,
            "grad_norm": None if context.grad_norm is None else float(context.grad_norm),
            "lr": lr,
            "tokens_per_second": tokens / seconds,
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
        self._publish(record)

    def on_train_end(self, context: CallbackContext) -> None:
        self.display.stop()
        if self.first is None:
            self.display.say(
                f"Nothing to train: the run is at step {context.train_state.iteration} of {self.last_step}."
            )
            return
        first, last = self.first, self.latest
        speed = statistics.median(self.speeds) if self.speeds else last["tokens_per_second"]
        memory = f", peak {last['peak_memory_gib']:.1f} GiB" if self.on_gpu else ""
        self.display.say(
            f"Steps {first['step']} to {last['step']}: loss {first['loss']:.4f} -> {last['loss']:.4f}, "
            f"median {speed:,.0f} tokens/s{memory}."
        )

    def on_eval_end(self, context: CallbackContext) -> None:
        losses = [
            float(found["lm loss"])
            for found in from_all_ranks({k: float(v) for k, v in (context.total_loss_dict or {}).items()})
            if "lm loss" in found
        ]
        if losses:
            self.display.say(f"Validation loss at step {context.train_state.iteration}: {losses[-1]:.4f}")

    def on_checkpoint_saved(self, context: CallbackContext) -> None:
        self.display.say(f"Saved step {context.durable_iteration} to {get_args().save}")

    def _publish(self, record: dict[str, Any]) -> None:
        if self.first is None:
            self.first = record
            show_fired(self.display, self.handle, from_all_ranks)
            for name, notes in self._notes().items():
                if late := [note for note in notes if note not in self.shown[name]]:
                    self.display.say(f"{name}: {'; '.join(late)}")
        else:
            self.speeds.append(record["tokens_per_second"])
        self.latest = record
        if self.metrics:
            self.metrics.append(record)
        self.display.step(record)
        # Megatron writes the other four itself.
        extras = {f"yunmo/{k}": float(v) for k, v in record.items() if k not in ("step", "loss", "grad_norm", "lr")}
        if record["step"] % get_args().tensorboard_log_interval == 0:
            if writer := get_tensorboard_writer():
                for key, value in extras.items():
                    writer.add_scalar(key, value, record["step"])
            if wandb := get_wandb_writer():
                wandb.log(extras, record["step"])

    def _notes(self) -> dict[str, list[str]]:
        ranks = from_all_ranks({name: settings.notes for name, settings in self.handle.settings.items()})
        return {name: list(dict.fromkeys(note for notes in ranks for note in notes[name])) for name in ranks[0]}
