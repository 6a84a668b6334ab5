"""An estimate of what a rank sends in one step. A ring all-reduce of n bytes sends 2n(ranks - 1)/ranks."""

from collections.abc import Sequence

from yunmo_megatron.model.layers import layer_kind, share_sent
from yunmo_megatron.planning.stage import GIB, Stage


def traffic_gib(stages: Sequence[Stage]) -> dict[str, float]:
    """For each kind of parallelism, and whatever else the patches name, the most that any stage's rank sends."""
    sent = [_sent_bytes(stage) | stage.execution.extra_sent_bytes for stage in stages]
    return {kind: max(other.get(kind, 0) for other in sent) / GIB for stage in sent for kind in stage}


def _sent_bytes(stage: Stage) -> dict[str, float]:
    mesh, args, geometry, element = (
        stage.run.mesh,
        stage.run.args,
        stage.run.geometry,
        stage.run.precision.element_bytes,
    )
    per_channel = stage.micro_batches * stage.tokens * element
    passes = 2 + stage.execution.recomputes
    routed = stage.layers.count("E") * stage.hidden * 2 * passes * per_channel
    expert_ranks = mesh.expert * mesh.expert_tensor
    gathers = args.moe_token_dispatcher_type == "allgather"
    copies = expert_ranks - 1 if gathers else args.moe_router_topk * share_sent(expert_ranks)
    context = sum(layer_kind(symbol).context_traffic(geometry, mesh, stage.execution) for symbol in stage.layers)
    return {
        "data": _data_parallel_bytes(stage),
        "tensor": len(stage.layers) * geometry.hidden * 2 * share_sent(mesh.tensor) * passes * per_channel,
        "pipeline": (2 - stage.first - stage.last) * stage.hidden * per_channel,
        "context": context / mesh.tensor * passes * per_channel,
        "expert": routed * copies,
    }


def _data_parallel_bytes(stage: Stage) -> float:
    """Gradients go in fp32, to all replicas or to their owner alone. Owners then send the weights back."""
    mesh, (dense_padding, expert_padding) = stage.run.mesh, stage.padding
    for_an_entry = 4 + stage.run.precision.element_bytes if stage.shards_optimizer else 8
    in_a_matrix = for_an_entry + 4 * (stage.shards_optimizer and stage.execution.matrix_buffers == "compact")
    dense = stage.embeddings * for_an_entry + (stage.matrices + dense_padding) * in_a_matrix
    experts = (stage.experts + expert_padding) * in_a_matrix
    return dense * share_sent(mesh.data * mesh.context) + experts * share_sent(stage.expert_replicas)
