"""Where a step's figures go: the `--metrics` file, TensorBoard and W&B."""

from collections.abc import Callable, Iterator, Mapping
from typing import Any

from megatron.training import get_args, get_tensorboard_writer, get_wandb_writer

from yunmo_megatron.training.metrics import MetricsFile

Record = dict[str, Any]
_WRITTEN_BY_MEGATRON = "step", "loss", "grad_norm", "lr"


class Recorder:
    """Holds a step's record until the step has been evaluated, so that the file gets it once, and whole.

    That is before the step is saved. So a kill loses only records of steps that the restart does again.
    """

    def __init__(self, metrics: MetricsFile | None) -> None:
        self.metrics = metrics
        self.held: Record | None = None

    def hold(self, record: Record) -> None:
        self.flush()
        self.held = record
        if record["step"] % get_args().tensorboard_log_interval == 0:
            _write_scalars(record, record["step"])

    def add(self, blank: Record, figures: Record) -> None:
        """Add `figures` to a step's record, held or written. `blank` stands in for a step that has none."""
        _write_scalars(figures, blank["step"])
        if writer := get_tensorboard_writer():
            writer.flush()
        if self.held and self.held["step"] == blank["step"]:
            self.held |= figures
        elif self.metrics:
            self.metrics.add_to(blank, figures)

    def forget_after(self, step: int, say: Callable[[str], None], *, in_the_file: bool = True) -> None:
        """The run is about to do the steps after `step` anew."""
        self.flush()
        if self.metrics and in_the_file and (kept := self.metrics.forget_after(step)):
            say(f"{self.metrics.path} had steps after {step}, which this run does anew. A copy is {kept}.")
        if step and (writer := get_tensorboard_writer()):
            from tensorboard.compat.proto.event_pb2 import Event, SessionLog

            writer.file_writer.add_event(Event(step=step + 1, session_log=SessionLog(status=SessionLog.START)))

    def flush(self) -> None:
        record, self.held = self.held, None
        if record and self.metrics:
            self.metrics.append(record)


def _write_scalars(figures: Record, step: int) -> None:
    scalars = dict(_flattened("yunmo", {k: v for k, v in figures.items() if k not in _WRITTEN_BY_MEGATRON}))
    if writer := get_tensorboard_writer():
        for tag, value in scalars.items():
            writer.add_scalar(tag, value, step)
    if wandb := get_wandb_writer():
        wandb.log(scalars, step)


def _flattened(prefix: str, figures: Mapping[str, object]) -> Iterator[tuple[str, float]]:
    for key, value in figures.items():
        if isinstance(value, Mapping):
            yield from _flattened(f"{prefix}/{key}", value)
        elif isinstance(value, int | float):
            yield f"{prefix}/{key}", float(value)
