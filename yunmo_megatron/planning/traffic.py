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
    gradient_bytes = 4 + element if args.use_distributed_optimizer else 8
    dense = (stage.embeddings + stage.matrices) * share_sent(mesh.data * mesh.context)
    routed = stage.layers.count("E") * stage.hidden * 2 * passes * per_channel
    expert_ranks = mesh.expert * mesh.expert_tensor
    gathers = args.moe_token_dispatcher_type == "allgather"
    copies = expert_ranks - 1 if gathers else args.moe_router_topk * share_sent(expert_ranks)
    context = sum(layer_kind(symbol).context_traffic(geometry, mesh, stage.execution) for symbol in stage.layers)
    return {
        "data": gradient_bytes * (dense + stage.experts * share_sent(stage.expert_replicas)),
        "tensor": len(stage.layers) * geometry.hidden * 2 * share_sent(mesh.tensor) * passes * per_channel,
        "pipeline": (2 - stage.first - stage.last) * stage.hidden * per_channel,
        "context": context / mesh.tensor * passes * per_channel,
        "expert": routed * copies,
    }
