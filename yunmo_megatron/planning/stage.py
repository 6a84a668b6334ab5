"""What one rank of a pipeline stage holds and does: the input of the memory and traffic estimates."""

import math
from collections.abc import Sequence

from yunmo_megatron.description import Run
from yunmo_megatron.model.execution import Execution
from yunmo_megatron.model.layers import CannotEstimate, layer_kind
from yunmo_megatron.model.totals import position_weights, require_known_architecture
from yunmo_megatron.planning.batch_sizes import batch_schedule
from yunmo_megatron.registry import Patch

GIB = 2**30
_NOT_MODELLED = (
    "optimizer-cpu-offload",
    "use-precision-aware-optimizer",
    "cpu-offloading-num-layers",
    "fine-grained-activation-offloading",
    "pipeline-model-parallel-layout",
)


class Stage:
    """Counts of weights are those on one rank, in tensor elements."""

    def __init__(self, run: Run, index: int) -> None:
        self.run, args, geometry, mesh = run, run.args, run.geometry, run.mesh
        self.index, self.first, self.last = index, index == 0, index == mesh.pipeline - 1
        self.layers = _layers_of_stage(run, index) + geometry.mtp_layers * self.last
        self.micro_batches = micro_batches_of(run)
        self.chunks = virtual_stages_of(run)
        ahead = mesh.pipeline - index - 1
        if self.chunks > 1:  # the interleaved schedule's warm-up, in passes through one chunk
            ahead = 2 * ahead + (self.chunks - 1) * (args.microbatch_group_size_per_vp_stage or mesh.pipeline)
        self.in_flight = min(self.micro_batches, (ahead + 1) / self.chunks)
        """Micro-batches that have had their forward pass and wait for their backward pass. One counts in part if it
        has been through only some of the rank's chunks."""
        self.tokens = args.seq_length * args.micro_batch_size / mesh.context
        """Of a micro-batch, on this rank."""
        self.hidden = geometry.hidden / mesh.sequence_shards
        """Elements of the residual stream on this rank, for each of `tokens`."""

        self.vocabulary_weights = geometry.vocabulary * geometry.hidden / mesh.tensor
        embeds = self.first or (self.last and geometry.mtp_depth > 0)
        tables = embeds + self.last if args.untie_embeddings_and_output_weights else embeds or self.last
        self.embeddings = self.vocabulary_weights * tables + embeds * position_weights(geometry)
        kinds = list(map(layer_kind, self.layers))
        mtp_projections = self.last * geometry.mtp_depth * 2 * geometry.hidden**2
        self.matrices = (sum(kind.weights(geometry) for kind in kinds) + mtp_projections) / mesh.tensor
        expert_ranks = mesh.expert * mesh.expert_tensor
        self.experts = sum(kind.routed_weights(geometry)[0] for kind in kinds) / expert_ranks
        self.expert_replicas = mesh.world // (mesh.pipeline * expert_ranks)
        self.shards_optimizer = args.use_distributed_optimizer or args.optimizer == "dist_muon"

        self.execution = Execution(
            recomputes=args.recompute_granularity == "full",
            layers_per_checkpoint=args.recompute_num_layers or 1,
            stores_attention_logits=not run.backend.uses_te,
            matrix_state_bytes=8 if args.optimizer in ("adam", "soap") else 4,
            matrix_buffers="flat" if args.optimizer in ("adam", "sgd") else args.layer_wise_param_layout,
        )

    @property
    def padding(self) -> tuple[float, float]:
        """Unused entries in the buffers of the matrices and of the experts.

        A rank that owns whole matrices has a shard no smaller than the largest, and all shards are of one size. So on
        many data-parallel ranks the buffers grow with the job.
        """
        geometry, mesh = self.run.geometry, self.run.mesh
        if not self.shards_optimizer or self.execution.matrix_buffers != "padded":
            return 0.0, 0.0
        dense = max((layer_kind(symbol).largest_weight(geometry) for symbol in self.layers), default=0) / mesh.tensor
        expert = bool(self.experts) * geometry.first_mlp_weight(geometry.expert_ffn) / mesh.expert_tensor
        return (
            max(0.0, dense * mesh.data * mesh.context - self.matrices),
            max(0.0, expert * self.expert_replicas - self.experts),
        )


def stages_of(run: Run, patches: Sequence[Patch]) -> list[Stage]:
    """One rank of each pipeline stage, with the patches' estimates applied. May raise `CannotEstimate`."""
    require_known_architecture(run.geometry)
    if flags := run.weight_sharding_flags + [flag for flag in _NOT_MODELLED if run.flags.get(flag)]:
        raise CannotEstimate(f"there is no formula for --{flags[0]}")
    stages = [Stage(run, index) for index in range(run.mesh.pipeline)]
    for stage in stages:
        for patch in patches:
            for estimate in patch.estimates:
                estimate(stage, run.patches[patch.name])
    return stages


def micro_batches_of(run: Run) -> int:
    """Those that a rank runs in a step; under a batch-size schedule, at its end."""
    samples = max(batch_schedule(run.flags).values(), default=run.args.global_batch_size or 0)
    return max(1, samples // (run.mesh.data * run.args.micro_batch_size))


def virtual_stages_of(run: Run) -> int:
    """The chunks of layers that each pipeline rank holds."""
    args, geometry, ranks = run.args, run.geometry, run.mesh.pipeline
    if len(geometry.pattern_parts) > 1:
        return len(geometry.pattern_parts) // ranks
    if layers := args.num_layers_per_virtual_pipeline_stage:
        return math.ceil(len(geometry.layers) / (geometry.symbols_per_layer * ranks * layers))
    return args.num_virtual_stages_per_pipeline_rank or 1


def _layers_of_stage(run: Run, index: int) -> str:
    geometry, stages = run.geometry, run.mesh.pipeline
    if len(geometry.pattern_parts) > 1:
        return "".join(geometry.pattern_parts[index::stages])
    ends = {0: run.args.decoder_first_pipeline_num_layers, stages - 1: run.args.decoder_last_pipeline_num_layers}
    fixed = {stage: count * geometry.symbols_per_layer for stage, count in ends.items() if count}
    even = math.ceil((len(geometry.layers) - sum(fixed.values())) / max(1, stages - len(fixed)))
    start = sum(fixed.get(earlier, even) for earlier in range(index))
    return geometry.layers[start : start + fixed.get(index, even)]
