"""An estimate of the memory that the fullest rank needs, from the flags alone.

It counts the tensors that live at two moments, the loss and the backward pass of the largest block, and takes
the larger sum. Activations are counted in numbers a token.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

from yunmo_megatron.planning.defaults import geometry_of
from yunmo_megatron.planning.layout import Layout
from yunmo_megatron.planning.plan import Plan

GIB = 2**30
_PROCESS_GIB = 2.5
"""Host memory of Python, torch, Megatron and the CUDA libraries."""


@dataclass(frozen=True)
class Footprint:
    state_gib: float
    """Weights, gradients, master weights and optimizer state."""
    activations_gib: float
    host_gib: float

    @property
    def device_gib(self) -> float:
        return self.state_gib + self.activations_gib


class _Block(NamedTuple):
    kept: float
    """From its forward pass to its backward pass, its input included."""
    working: float
    """More, for a moment."""


class Rank:
    """One rank of a pipeline stage."""

    def __init__(self, plan: Plan, world: int, stage: int) -> None:
        self.geometry = geometry = geometry_of(plan)
        self.args, self.layout = geometry.args, Layout.of(geometry.args)
        self.patches, self.engine = plan.selection.options, plan.selection.engine
        stages = self.layout.pipeline
        self.first, self.last = stage == 0, stage == stages - 1
        parts = geometry.pattern_parts
        each = math.ceil(len(geometry.layers) / stages)
        self.layers = "".join(parts[stage::stages]) if len(parts) > 1 else geometry.layers[stage * each :][:each]
        self.replicas = world // self.layout.replica
        self.micro_batches = max(1, (self.args.global_batch_size or 0) // (self.replicas * self.args.micro_batch_size))
        self.in_flight = min(self.micro_batches, stages - stage)
        self.tokens = self.args.seq_length * self.args.micro_batch_size / self.layout.context
        self.number_bytes = 2 if self.args.bf16 or self.args.fp16 else 4
        self.hidden = geometry.hidden / (self.layout.tensor if self.args.sequence_parallel else 1)
        self.recomputes = self.engine.activation_checkpointing or self.args.recompute_granularity == "full"

        self.table = geometry.vocabulary * geometry.hidden / self.layout.tensor
        untied = self.args.untie_embeddings_and_output_weights
        self.embeddings = self.table * (self.first + self.last if untied else self.first or self.last)
        self.matrices = sum(map(geometry.weights, self.layers)) / self.layout.tensor
        expert_ranks = self.layout.expert * self.layout.expert_tensor(self.args)
        experts = self.layers.count("E") * (self.args.num_experts or 0) * geometry.mlp_weights(geometry.expert_ffn)
        self.experts, self.expert_replicas = experts / expert_ranks, world // (stages * expert_ranks)

    def state_bytes(self) -> float:
        args, master = self.args, 4 * (self.number_bytes == 2)
        moments = 4 if "muonclip" in self.patches or "muon" in args.optimizer else 8
        dense = self.embeddings * (master + 8) + self.matrices * (master + moments)
        experts = self.experts * (master + moments)
        if args.use_distributed_optimizer:
            dense, experts = dense / (self.replicas * self.layout.context), experts / self.expert_replicas
        return (self.embeddings + self.matrices + self.experts) * (self.number_bytes + 4) + dense + experts

    def activation_bytes(self) -> tuple[float, float]:
        """On the device at the peak, and on the host."""
        layers, offloads = self.layers, "activation-offload" in self.patches
        per_layer = 1 if self.geometry.hybrid else 2
        per_unit = per_layer * (self.args.recompute_num_layers or (2 if offloads and self.geometry.hybrid else 1))
        keep = per_layer * self.patches.get("activation-checkpointing", {}).get("keep_layers", 0)
        cut = max(0, len(layers) - keep) if self.recomputes else 0
        units = [layers[start : start + per_unit] for start in range(0, cut, per_unit)]
        plain = [self._block(symbol, self.tokens) for symbol in layers[cut:]]
        inputs, kept = len(units) * self.hidden, sum(block.kept for block in plain)
        parked, inputs = (inputs, self.hidden) if offloads else (0.0, inputs)
        earlier = (self.in_flight - 1) * (inputs + kept)
        backward = [kept + block.working for block in plain]
        backward += [self._recomputed(unit, offloads) for unit in units]
        each = self.tokens * self.number_bytes
        peak = max((inputs + max(backward, default=0) + 2 * self.hidden) * each, (inputs + kept) * each + self._loss())
        return earlier * each + peak, self.in_flight * parked * each

    def _recomputed(self, unit: str, offloads: bool) -> float:
        """What the layers of one checkpoint need in the backward pass, beyond the inputs held and two gradients."""
        segment = self._shared_segment(unit)
        blocks = [self._block(symbol, segment or self.tokens) for symbol in unit]
        needed = sum(block.kept for block in blocks) + max(block.working for block in blocks)
        if segment:  # with offloading, the next input is on its way
            return needed * segment / self.tokens + offloads * self.hidden
        return needed - self.hidden

    def _shared_segment(self, unit: str) -> float:
        """Tokens in the segments by which a mixer and its MLP go together, or 0."""
        segment, scattered = self._segment(unit[0]), self.args.sequence_parallel and self.layout.tensor > 1
        together = self.patches.get("activation-checkpointing", {}).get("by_segments") and set(unit[1:]) == {"-"}
        replays = unit[0] == "K" or segment < self.tokens
        return min(segment, self.tokens) if together and replays and not (scattered or self.args.hidden_dropout) else 0

    def _segment(self, symbol: str) -> int:
        """Tokens in the segments by which a whole mixer goes, or 0."""
        if symbol == "K" and self.layout.context == 1 and self.patches.get("kda-serial", {}).get("whole_layer"):
            return self.engine.recurrent_segment_tokens
        if symbol in "*+" and self.args.dataloader_inter_document_masking:
            return self.patches.get("attention-init", {}).get("segment_tokens", 0)
        return 0

    def _loss(self) -> float:
        if not self.last:
            return 0.0
        rows, states = self.table / self.geometry.hidden, 4 * self.tokens * self.geometry.hidden * self.number_bytes
        if "fused-loss" not in self.patches:
            return states + self.tokens * rows * (self.number_bytes + 4)
        chunk = min(self.tokens, self.patches["fused-loss"]["chunk_tokens"])
        summed = 4 * self.table * (chunk < self.tokens)  # the weight's gradient, over the chunks
        if self.engine.cross_entropy_backend == "liger":
            widened = 6 * chunk * (self.layout.tensor > 1)
        else:
            widened = 4 * min(chunk, 4096)
        return states + summed + rows * (chunk * self.number_bytes + widened)

    def _block(self, symbol: str, tokens: float) -> _Block:
        """A block that replays itself keeps only its input and its norm's output, and works on a part at a time."""
        geometry, args, tensor, piece = self.geometry, self.args, self.layout.tensor, self._segment(symbol)
        if symbol == "K":
            kept, working = 11 * geometry.kda_width / tensor, 20 * geometry.kda_width / tensor
            if not piece and (rule_alone := self.engine.recurrent_segment_tokens):
                working = working / 4 + working * min(1, rule_alone / tokens / self.layout.context)
        elif symbol in "*+":
            groups, width, value_width = geometry.attention_widths(symbol)
            kept = (geometry.heads + groups) * (width + value_width) / tensor
            working = 1.5 * kept
            if "attention-init" not in self.patches:
                logits = geometry.heads / tensor * args.seq_length
                kept, working = kept + logits, working + 4 * logits
        else:
            routed = args.moe_router_topk * (symbol == "E")
            other = (args.moe_shared_expert_intermediate_size or 0) if routed else geometry.ffn
            width = (routed * geometry.expert_ffn + other) / tensor
            kept, working = 3 * width + routed * self.hidden, 2 * width + 2 * routed * self.hidden
            piece = self.engine.feed_forward_chunk_tokens * (not routed)
            if piece and not self.engine.feed_forward_serial_backward:
                working, piece = working * min(1, piece / tokens), 0
        if 0 < piece < tokens:
            return _Block(2 * self.hidden, (kept + working) * piece / tokens + self.hidden)
        return _Block(2 * self.hidden + kept, working)


def ranks_of_stages(plan: Plan, world: int) -> list[Rank]:
    return [Rank(plan, world, stage) for stage in range(plan.flags.get("pipeline-model-parallel-size", 1))]


def estimate(plan: Plan, world: int) -> Footprint:
    footprints = []
    for rank in ranks_of_stages(plan, world):
        device, host = rank.activation_bytes()
        footprints.append(Footprint(rank.state_bytes() / GIB, device / GIB, _PROCESS_GIB + host / GIB))
    return max(footprints, key=lambda footprint: footprint.device_gib)
