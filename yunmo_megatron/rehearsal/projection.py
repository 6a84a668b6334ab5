"""From rehearsed steps to a whole step of the job, on a network of given bandwidths. Nothing here is measured."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from yunmo_megatron.model.layers import share_sent
from yunmo_megatron.model.mesh import share_between_nodes
from yunmo_megatron.rehearsal.results import Collective, Measurement, Traffic

_GB = 1e9


@dataclass(frozen=True, kw_only=True)
class Network:
    """Bandwidths are those of one GPU in one direction, in GB/s. Consecutive ranks fill a node."""

    gpus_per_node: int
    intra_node_bandwidth: float
    inter_node_bandwidth: float
    latency_us: float

    def seconds(self, collective: Collective, rank: int, calls: float, size: float) -> float:
        """The time of so many `calls` on `rank`, whose whole tensors have `size` bytes in all."""
        if collective.operation == "receive":  # links are full duplex, and each receive goes with a send
            return 0.0
        ranks, node, sent = len(collective.ranks), rank // self.gpus_per_node, sent_bytes(collective, size)
        near = sum(other // self.gpus_per_node == node for other in collective.ranks)
        leaving = sent * share_between_nodes(ranks, near, all_to_all=collective.operation == "all_to_all")
        on_the_wire = max((sent - leaving) / self.intra_node_bandwidth, leaving / self.inter_node_bandwidth) / _GB
        return on_the_wire + calls * self.latency_us * 1e-6

    def traffic_seconds(self, traffic: Traffic, rank: int) -> float:
        return sum(self.seconds(kind, rank, calls, traffic.bytes[kind]) for kind, calls in traffic.calls.items())


def sent_bytes(collective: Collective, size: float) -> float:
    """What leaves a rank for a whole tensor of `size` bytes, under ring algorithms and an even all-to-all."""
    share = share_sent(len(collective.ranks))
    factors = {"all_reduce": 2 * share, "all_gather": share, "reduce_scatter": share, "all_to_all": share, "receive": 0}
    return size * factors.get(collective.operation, 1)


class WholeStep:
    """A rank's step as a part that each micro-batch repeats, and a part that comes once."""

    def __init__(self, measurement: Measurement, micro_batches: int) -> None:
        self.rank, self.micro_batches, self._timed = measurement.rank, micro_batches, measurement.steps[1:]
        rehearsed = sum(step.micro_batches for step in self._timed)
        self.micro_batch_seconds = sum(step.passes_seconds for step in self._timed) / rehearsed
        self.update_seconds = sum(step.seconds - step.passes_seconds for step in self._timed) / len(self._timed)
        self.compute_seconds = micro_batches * self.micro_batch_seconds + self.update_seconds

    def traffic(self) -> Traffic:
        """That of a whole step: on the line through the shortest timed step and the mean of the longest."""
        shortest, most = self._timed[0], self._timed[-1].micro_batches
        longest = [step.traffic for step in self._timed if step.micro_batches == most]
        reach = (self.micro_batches - most) / (most - shortest.micro_batches) if most < self.micro_batches else 0

        def extended(short: Counter[Collective], long: Sequence[Counter[Collective]]) -> Counter[Collective]:
            means = {kind: sum(own[kind] for own in long) / len(long) for counts in long for kind in counts}
            return Counter({kind: round(mean + reach * max(0, mean - short[kind])) for kind, mean in means.items()})

        return Traffic(
            extended(shortest.traffic.calls, [traffic.calls for traffic in longest]),
            extended(shortest.traffic.bytes, [traffic.bytes for traffic in longest]),
        )


def job_seconds(stages: Sequence[WholeStep], network: Network, idle_micro_batches: float) -> tuple[float, float]:
    """The time of a step if no communication overlaps with compute, and if all of it does.

    Args:
        idle_micro_batches: The pipeline's bubble, in micro-batches of its slowest stage.
    """
    serial, overlapped = [], []
    for stage in stages:
        talking = network.traffic_seconds(stage.traffic(), stage.rank)
        passes = stage.micro_batches * stage.micro_batch_seconds
        serial.append(passes + talking)
        overlapped.append(max(passes, talking))
    stretch, update = 1 + idle_micro_batches / stages[0].micro_batches, max(stage.update_seconds for stage in stages)
    return max(serial) * stretch + update, max(overlapped) * stretch + update
