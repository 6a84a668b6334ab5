"""Reading the clock and the memory of the rehearsed rank, at the moments that the hooks name."""

import resource
import time
from collections.abc import Callable

import torch

from yunmo_megatron.rehearsal.results import Collective, Measurement, Step


class Recorder:
    def __init__(self, rank: int, *, on_gpu: bool) -> None:
        self.measurement, self.on_gpu = Measurement(rank=rank), on_gpu
        self.step: Step | None = None
        """The step that is running. Collectives outside a step, at start-up and for logging, are not counted."""
        self.count_state: Callable[[], dict[str, int]] = dict

    def count(self, collective: Collective, size: int) -> None:
        if self.step:
            self.step.traffic.calls[collective] += 1
            self.step.traffic.bytes[collective] += size

    def now(self) -> float:
        """The time, once the device has finished what it was given."""
        if self.on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter()

    def note_what_stays(self) -> None:
        """The memory that is held from one step to the next."""
        self.measurement.state_bytes = self.count_state()
        if self.on_gpu:
            self.measurement.device_bytes["between_steps"] = torch.cuda.memory_allocated()

    def note_peak(self, part: str) -> None:
        """The peak since the last call belongs to this `part` of the run."""
        if self.on_gpu:
            measurement, peak = self.measurement, torch.cuda.max_memory_allocated()
            measurement.peak_bytes = max(measurement.peak_bytes, peak)
            for name, size in ((part, peak), ("peak_reserved", torch.cuda.max_memory_reserved())):
                measurement.device_bytes[name] = max(measurement.device_bytes.get(name, 0), size)
            torch.cuda.reset_peak_memory_stats()

    def finish(self) -> Measurement:
        measurement = self.measurement
        measurement.host_peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
        if self.on_gpu:
            measurement.device_name = torch.cuda.get_device_name()
        else:
            measurement.peak_bytes = measurement.host_peak_bytes
        return measurement
