"""An estimate of what a rank sends in one step. A ring all-reduce of n bytes sends 2n(ranks - 1)/ranks."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from yunmo_megatron.model.layers import layer_kind, share_sent
from yunmo_megatron.model.mesh import share_between_nodes
from yunmo_megatron.planning.stage import GIB, Stage


class _Flow(NamedTuple):
    """Bytes that a rank sends to a group of `ranks`, which lie `stride` apart."""

    axis: str
    size: float
    ranks: int
    stride: int
    all_to_all: bool = False


def traffic_gib(stages: Sequence[Stage]) -> dict[str, float]:
    """For each kind of parallelism, and whatever else the patches name, the most that any stage's rank sends."""
    sent = [_by_axis(stage, lambda flow: 1) | stage.execution.extra_sent_bytes for stage in stages]
    return _most_gib(sent)


def between_nodes_gib(stages: Sequence[Stage], gpus_per_node: int) -> dict[str, float]:
    """For each kind of parallelism, the part of `traffic_gib` that leaves a node. Consecutive ranks fill a node."""

    def share(flow: _Flow) -> float:
        near = min(flow.ranks, len(range(0, gpus_per_node, flow.stride)))
        return share_between_nodes(flow.ranks, near, all_to_all=flow.all_to_all)

    return _most_gib([_by_axis(stage, share) for stage in stages])


def _most_gib(sent: Sequence[dict[str, float]]) -> dict[str, float]:
    return {kind: max(other.get(kind, 0) for other in sent) / GIB for stage in sent for kind in stage}


def _by_axis(stage: Stage, share: Callable[[_Flow], float]) -> dict[str, float]:
    totals = dict.fromkeys(("data", *stage.run.mesh.sizes), 0.0)
    for flow in _data_parallel_flows(stage):
        totals[flow.axis] += flow.size * share(flow)
    per_channel = stage.micro_batches * stage.tokens * stage.run.precision.element_bytes
    for flow in _activation_flows(stage):
        totals[flow.axis] += flow.size * per_channel * share(flow)
    return totals


def _activation_flows(stage: Stage) -> Iterator[_Flow]:
    """In tensor elements for each of the stage's tokens."""
    mesh, args, geometry = stage.run.mesh, stage.run.args, stage.run.geometry
    passes = 2 + stage.execution.recomputes
    stride = mesh.tensor * mesh.context * (1 if args.use_tp_pp_dp_mapping else mesh.data)
    yield _Flow("pipeline", (2 - stage.first - stage.last) * stage.hidden, mesh.pipeline, stride)
    ranks, gathers = mesh.expert * mesh.expert_tensor, args.moe_token_dispatcher_type == "allgather"
    copies = ranks - 1 if gathers else args.moe_router_topk * share_sent(ranks)
    yield _Flow("expert", stage.layers.count("E") * stage.hidden * 2 * passes * copies, ranks, 1, not gathers)
    if mesh.two_dimensional:
        yield _exchanges(stage, 2 * 2 * stage.hidden)
    for symbol, count in Counter(stage.layers).items():
        kind, repeats = layer_kind(symbol), count * passes / mesh.tensor
        yield from (flow._replace(size=count * flow.size) for flow in _tensor_flows(stage, symbol, passes))
        total = kind.context_traffic(geometry, mesh, stage.execution)
        ring = kind.ring_traffic(geometry, mesh, stage.execution)
        degree = mesh.token_shards if ring is None else stage.execution.all_to_all_ranks
        yield _Flow("context", repeats * (total - (ring or 0)), degree, mesh.tensor_x, all_to_all=True)
        yield _Flow("context", repeats * (ring or 0), mesh.token_shards // degree, mesh.tensor_x * degree)


def _tensor_flows(stage: Stage, symbol: str, passes: int) -> Iterator[_Flow]:
    """Those of one layer. A linear layer that gathers its input does so once more, for its weight's gradient."""
    mesh, geometry, kind = stage.run.mesh, stage.run.geometry, layer_kind(symbol)
    x, y = mesh.tensor_x, mesh.tensor_y
    regathered = passes * kind.regathered_channels(geometry, mesh) * share_sent(x) / y
    yield _Flow("tensor_x" if mesh.two_dimensional else "tensor", regathered, x, 1)
    if mesh.two_dimensional and (widths := kind.projections(geometry)):
        along_x = (geometry.hidden * bool(widths.inward) + widths.narrow) * (passes + 1) + geometry.hidden * passes
        along_y = widths.inward * passes + widths.outward * (passes + 1)
        yield _Flow("tensor_x", along_x * (x - 1) / mesh.tensor, x, 1)
        yield _Flow("tensor_y", along_y * (y - 1) / mesh.tensor, y, x)
        yield _exchanges(stage, passes * widths.narrow / x)
        return
    if mesh.two_dimensional:
        yield _exchanges(stage, 2 * passes * stage.hidden)
    if symbol != "E" or stage.run.args.moe_shared_expert_intermediate_size:
        collectives = 2 * passes + mesh.sequence_parallel
        yield _Flow("tensor", geometry.hidden * collectives * share_sent(mesh.tensor), mesh.tensor, 1)


def _exchanges(stage: Stage, elements: float) -> _Flow:
    """The all-to-alls between the two-dimensional layout and whole tokens."""
    ranks = stage.run.mesh.tensor
    return _Flow("tensor", elements * share_sent(ranks), ranks, 1, all_to_all=True)


def _data_parallel_flows(stage: Stage) -> Iterator[_Flow]:
    """Gradients go in fp32, to all replicas or to their owner alone. Owners then send the weights back."""
    mesh, (dense_padding, expert_padding) = stage.run.mesh, stage.padding
    for_an_entry = 4 + stage.run.precision.element_bytes if stage.shards_optimizer else 8
    in_a_matrix = for_an_entry + 4 * (stage.shards_optimizer and stage.execution.matrix_buffers == "compact")
    dense = stage.embeddings * for_an_entry + (stage.matrices + dense_padding) * in_a_matrix
    for size, ranks, stride in (
        (dense, mesh.data * mesh.context, mesh.tensor),
        ((stage.experts + expert_padding) * in_a_matrix, stage.expert_replicas, mesh.expert * mesh.expert_tensor),
    ):
        yield _Flow("data", size * share_sent(ranks), ranks, stride)
