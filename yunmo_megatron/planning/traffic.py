"""An estimate of what a rank sends in one step. A ring all-reduce of n bytes sends 2n(ranks - 1)/ranks."""

from yunmo_megatron.config.degrees import ulysses_degree
from yunmo_megatron.planning.footprint import GIB, Rank, ranks_of_stages
from yunmo_megatron.planning.plan import Plan


def traffic_gib(plan: Plan, world: int) -> dict[str, float]:
    """For each kind of parallelism, the most that any stage's rank sends."""
    stages = [_sent(rank) for rank in ranks_of_stages(plan, world)]
    return {kind: max(stage[kind] for stage in stages) / GIB for kind in stages[0]}


def _away(ranks: int) -> float:
    """The part of a tensor that leaves a rank when it is spread over `ranks`."""
    return 1 - 1 / ranks


def _sent(rank: Rank) -> dict[str, float]:
    layout, args, hidden = rank.layout, rank.args, rank.geometry.hidden
    each = rank.micro_batches * rank.tokens * rank.number_bytes
    passes = 2 + rank.recomputes
    gradient_bytes = 4 + rank.number_bytes if args.use_distributed_optimizer else 8
    dense = (rank.embeddings + rank.matrices) * _away(rank.replicas * layout.context)
    routed = rank.layers.count("E") * rank.hidden * 2 * passes * each
    spread = layout.expert * layout.expert_tensor(args)
    copies = spread - 1 if args.moe_token_dispatcher_type == "allgather" else args.moe_router_topk * _away(spread)
    muon = rank.matrices * _away(layout.tensor) + rank.experts * _away(layout.expert_tensor(args))
    return {
        "data": gradient_bytes * (dense + rank.experts * _away(rank.expert_replicas)),
        "tensor": len(rank.layers) * hidden * 2 * _away(layout.tensor) * passes * each,
        "pipeline": (2 - rank.first - rank.last) * rank.hidden * each,
        "context": sum(_context(rank, symbol) for symbol in rank.layers) / layout.tensor * passes * each,
        "expert": routed * copies,
        "muonclip": 2 * 2 * muon * ("muonclip" in rank.patches),
    }


def _context(rank: Rank, symbol: str) -> float:
    """Numbers sent for each of this rank's tokens, in one pass through a block."""
    geometry, ranks = rank.geometry, rank.layout.context
    options = rank.patches.get("ulysses", {"algo": "hybrid_cp_algo", "degree": 1})
    if symbol == "K":  # chunk-wise, only states travel
        return 5 * geometry.kda_width * _away(ranks) * (options.get("kda_mode") != "chunkwise")
    if symbol not in "*+":
        return 0.0
    degree = ulysses_degree(options, ranks, geometry.heads // rank.layout.tensor)
    groups, width, value_width = geometry.attention_widths(symbol)
    keys = max(groups, degree * rank.layout.tensor) * (width + value_width)
    # The causal mask hides half of a ring rank's keys from the ranks after it.
    return (geometry.heads * (width + value_width) + keys) * _away(degree) + 0.75 * keys * (ranks // degree - 1)
