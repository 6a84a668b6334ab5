"""The kinds of layer. One entry of `LAYER_KINDS` gives a kind's weights, FLOPs, memory, traffic and Muon matrices."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, NamedTuple

from yunmo_megatron.errors import ConfigError
from yunmo_megatron.model.execution import Execution
from yunmo_megatron.model.geometry import Geometry
from yunmo_megatron.model.mesh import Mesh

if TYPE_CHECKING:
    from megatron.core.transformer import MegatronModule


class CannotEstimate(ConfigError):
    """A figure depends on something that we have no formula for."""


class Activations(NamedTuple):
    """A layer's activations on one rank, in tensor elements for each token."""

    kept: float
    """From the forward pass until the backward pass, the layer's input aside."""
    working: float
    """On top of that, at the peak of its backward pass."""
    replayed_tokens: float = 0
    """If not 0, the layer keeps none of this, and recomputes it for so many tokens at a time."""


class Projections(NamedTuple):
    """The channels of a layer's linear layers that touch the residual stream, for two-dimensional traffic."""

    inward: int
    """Out of the one that is split by heads; 0 if it has none."""
    outward: int
    """Into the last one."""
    narrow: int = 0
    """Out of those that all heads share, such as latents."""


class LayerKind:
    """A kind that Megatron has and that we have no formulas for. The others override what raises here."""

    needs_te = True
    """Whether Megatron builds it only from Transformer Engine's layers."""
    is_mixer = True
    """Whether it mixes tokens, as attention does and an MLP does not."""
    classes: Sequence[str] = ()
    """The names of Megatron's modules that hold its linear layers."""

    def __init__(self, name: str) -> None:
        self.name = name

    def weights(self, geometry: Geometry) -> int:
        """Entries in its matrices, routed experts aside."""
        raise self._no_formula()

    def routed_weights(self, geometry: Geometry) -> tuple[int, int]:
        """Entries in the matrices of all its routed experts, and of those that one token meets."""
        return 0, 0

    def largest_weight(self, geometry: Geometry) -> int:
        """Entries in the largest of the parameters that `weights` counts."""
        raise self._no_formula()

    def mixing_flops(self, geometry: Geometry, document_tokens: float) -> float:
        """FLOPs for each token, forward and backward, beyond the products with its weights."""
        raise self._no_formula()

    def activations(self, geometry: Geometry, mesh: Mesh, execution: Execution, tokens: float) -> Activations:
        """For a micro-batch of which a rank has `tokens`."""
        raise self._no_formula()

    def fp8_inputs(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float]:
        """With projections in FP8: the elements for a token that it no longer keeps, and the FP8 ones that it does."""
        raise self._no_formula()

    def context_traffic(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> float:
        """Tensor elements that the tensor-parallel ranks together send to context-parallel peers, a token and pass."""
        raise self._no_formula()

    def ring_traffic(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> float | None:
        """The part of `context_traffic` that goes round a ring; None if its all-to-all always spans all peers."""
        return None

    def regathered_channels(self, geometry: Geometry, mesh: Mesh) -> int:
        """Those that tensor-parallel ranks all-gather because there are more ranks than key-value heads."""
        return 0

    def projections(self, geometry: Geometry) -> Projections | None:
        """None if it takes whole tokens under two-dimensional tensor parallelism, and stays one-dimensional."""
        raise self._no_formula()

    def tensor_parallel_sizes(self, geometry: Geometry) -> dict[str, int]:
        """What tensor parallelism splits, in words, and how many there are."""
        return {}

    def grid_sizes(self, geometry: Geometry) -> dict[str, int]:
        """The same for the X axis of two-dimensional tensor parallelism."""
        return self.tensor_parallel_sizes(geometry)

    def muon_matrices(self, module: MegatronModule, linear: str, rows: int) -> Sequence[int] | None:
        """The heights of the matrices that repeat down the `rows` of the weight of `module`'s child `linear`.

        Muon orthogonalizes each logical matrix by itself. None means that the weight is a single matrix.
        """
        return None

    def muon_heads(self, module: MegatronModule, linear: str) -> Sequence[int]:
        """For each of `muon_matrices`, the height of one head, or 0 if it has none; for `muonclip.per_head`."""
        return ()

    def _no_formula(self) -> CannotEstimate:
        return CannotEstimate(f"there is no formula for {self.name} layers")


class StateSpace(LayerKind):
    classes: Sequence[str] = "GatedDeltaNet2", "MambaMixer"

    def muon_matrices(self, module: MegatronModule, linear: str, rows: int) -> Sequence[int] | None:
        return getattr(module, "in_proj_split_sections", None) if linear == "in_proj" else None

    def muon_heads(self, module: MegatronModule, linear: str) -> Sequence[int]:
        names = getattr(module, "in_proj_split_names", ()) if linear == "in_proj" else ()
        keys, values = module.config.linear_key_head_dim, module.config.linear_value_head_dim
        return [{"query": keys, "key": keys, "value": values}.get(name, 0) for name in names]


class Kda(StateSpace):
    needs_te = False
    classes = ("KimiDeltaAttention",)
    symbol = "K"

    def width(self, geometry: Geometry) -> int:
        return geometry.args.linear_num_key_heads * geometry.args.linear_key_head_dim

    def weights(self, geometry: Geometry) -> int:
        args, hidden, width = geometry.args, geometry.hidden, self.width(geometry)
        gate = args.linear_key_head_dim * (hidden + width) if geometry.model.kda_two_stage_gates else hidden * width
        return hidden * (4 * width + args.linear_num_key_heads) + 2 * gate

    def largest_weight(self, geometry: Geometry) -> int:
        """Queries, keys and values share a projection with the two gates, unless those have two stages."""
        return geometry.hidden * self.width(geometry) * (3 if geometry.model.kda_two_stage_gates else 5)

    def mixing_flops(self, geometry: Geometry, document_tokens: float) -> float:
        """The delta rule as a recurrence: three products with the state."""
        return 6 * 3 * self.width(geometry) * geometry.args.linear_value_head_dim

    def activations(self, geometry: Geometry, mesh: Mesh, execution: Execution, tokens: float) -> Activations:
        width, segment = self.width(geometry) / mesh.tensor, execution.mixer_segment_tokens.get(self.symbol, 0)
        working = (9 if execution.own_delta_rule else 20) * width
        if not segment and execution.recurrence_segment_tokens:
            working = working / 4 + working * min(1, execution.recurrence_segment_tokens / tokens / mesh.context)
        return Activations(11 * width, working, segment)

    def fp8_inputs(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float]:
        """The gates' projections still keep the norm's output."""
        width = self.width(geometry) / mesh.tensor
        return width, width + geometry.hidden

    def context_traffic(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> float:
        return 5 * self.width(geometry) * share_sent(mesh.token_shards) * execution.recurrence_exchanges_heads

    def projections(self, geometry: Geometry) -> Projections:
        gates = 2 * geometry.args.linear_key_head_dim * geometry.model.kda_two_stage_gates
        inward = self.largest_weight(geometry) // geometry.hidden
        return Projections(inward, self.width(geometry), geometry.args.linear_num_key_heads + gates)

    def tensor_parallel_sizes(self, geometry: Geometry) -> dict[str, int]:
        return {"KDA heads": geometry.args.linear_num_key_heads}


class Gdn(Kda):
    classes = ("GatedDeltaNet",)
    symbol = "G"

    def width(self, geometry: Geometry) -> int:
        """The channels of the keys, once each value head has its own."""
        return geometry.args.linear_num_value_heads * geometry.args.linear_key_head_dim

    def weights(self, geometry: Geometry) -> int:
        return self.largest_weight(geometry) + geometry.hidden * self._keys_and_values(geometry)[1]

    def largest_weight(self, geometry: Geometry) -> int:
        return geometry.hidden * 2 * (sum(self._keys_and_values(geometry)) + geometry.args.linear_num_value_heads)

    def fp8_inputs(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float]:
        inputs = self._keys_and_values(geometry)[1] / mesh.tensor + geometry.hidden
        return inputs, inputs

    def context_traffic(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> float:
        channels = 2 * sum(self._keys_and_values(geometry))
        return channels * share_sent(mesh.token_shards) * execution.recurrence_exchanges_heads

    def projections(self, geometry: Geometry) -> Projections:
        return Projections(self.largest_weight(geometry) // geometry.hidden, self._keys_and_values(geometry)[1])

    def tensor_parallel_sizes(self, geometry: Geometry) -> dict[str, int]:
        return {"key heads of Gated DeltaNet": geometry.args.linear_num_key_heads}

    def _keys_and_values(self, geometry: Geometry) -> tuple[int, int]:
        args = geometry.args
        return (
            args.linear_num_key_heads * args.linear_key_head_dim,
            args.linear_num_value_heads * args.linear_value_head_dim,
        )


class Attention(LayerKind):
    needs_te = False
    classes: Sequence[str] = ("SelfAttention",)
    symbol = "*"

    def key_value_heads(self, geometry: Geometry) -> int:
        return geometry.groups

    def head_widths(self, geometry: Geometry) -> int:
        """The channels of one head's key and of its value, together."""
        return 2 * geometry.head_width

    def weights(self, geometry: Geometry) -> int:
        heads = (2 + geometry.args.attention_output_gate) * geometry.heads + 2 * geometry.groups
        return geometry.hidden * geometry.head_width * heads

    def largest_weight(self, geometry: Geometry) -> int:
        return self.weights(geometry) - geometry.hidden * geometry.head_width * geometry.heads

    def mixing_flops(self, geometry: Geometry, document_tokens: float) -> float:
        """Only the half of the logits that the causal mask leaves."""
        return 3 * geometry.heads * self.head_widths(geometry) * document_tokens

    def activations(self, geometry: Geometry, mesh: Mesh, execution: Execution, tokens: float) -> Activations:
        kept = (geometry.heads + self.key_value_heads(geometry)) * self.head_widths(geometry) / mesh.tensor
        logits = geometry.heads / mesh.tensor * geometry.args.seq_length * execution.stores_attention_logits
        return Activations(kept + logits, 1.5 * kept + 4 * logits, execution.mixer_segment_tokens.get(self.symbol, 0))

    def fp8_inputs(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float]:
        """The core attention still keeps its output."""
        hidden = geometry.hidden / mesh.sequence_shards
        return hidden, hidden + geometry.heads * geometry.head_width / mesh.tensor

    def context_traffic(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> float:
        channels = geometry.heads * self.head_widths(geometry) + self._sent_keys(geometry, mesh, execution)
        return channels * share_sent(execution.all_to_all_ranks) + self.ring_traffic(geometry, mesh, execution)

    def ring_traffic(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> float:
        """The causal mask hides half of a rank's keys from the ranks after it."""
        return 0.75 * self._sent_keys(geometry, mesh, execution) * (mesh.token_shards // execution.all_to_all_ranks - 1)

    def regathered_channels(self, geometry: Geometry, mesh: Mesh) -> int:
        return self.projections(geometry).inward * (self.key_value_heads(geometry) < mesh.tensor_x)

    def _sent_keys(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> int:
        """The channels of keys and values, repeated until each rank has a head."""
        heads = max(self.key_value_heads(geometry), execution.all_to_all_ranks * mesh.tensor_x)
        return heads * self.head_widths(geometry)

    def projections(self, geometry: Geometry) -> Projections:
        return Projections(self.largest_weight(geometry) // geometry.hidden, geometry.heads * geometry.head_width)

    def muon_matrices(self, module: MegatronModule, linear: str, rows: int) -> Sequence[int] | None:
        config = module.config
        queries = config.num_attention_heads // config.num_query_groups * config.kv_channels
        group = [queries] * (1 + config.attention_output_gate) + [config.kv_channels] * 2
        return group if linear == "linear_qkv" else None

    def muon_heads(self, module: MegatronModule, linear: str) -> Sequence[int]:
        return [module.config.kv_channels] * (3 + module.config.attention_output_gate) * (linear == "linear_qkv")


class LatentAttention(Attention):
    classes = ("MultiLatentAttention", "AbsorbedMLASelfAttention")
    symbol = "+"

    def key_value_heads(self, geometry: Geometry) -> int:
        return geometry.heads

    def head_widths(self, geometry: Geometry) -> int:
        return geometry.args.qk_head_dim + geometry.args.qk_pos_emb_head_dim + geometry.args.v_head_dim

    def weights(self, geometry: Geometry) -> int:
        args, hidden, heads = geometry.args, geometry.hidden, geometry.heads
        queries = heads * (args.qk_head_dim + args.qk_pos_emb_head_dim)
        query = args.q_lora_rank * (hidden + queries) if args.q_lora_rank else hidden * queries
        up = args.kv_lora_rank * heads * (args.qk_head_dim + args.v_head_dim)
        return query + hidden * (args.kv_lora_rank + args.qk_pos_emb_head_dim + heads * args.v_head_dim) + up

    def largest_weight(self, geometry: Geometry) -> int:
        args = geometry.args
        query = (args.q_lora_rank or geometry.hidden) * (args.qk_head_dim + args.qk_pos_emb_head_dim)
        return geometry.heads * max(query, geometry.hidden * args.v_head_dim)

    def fp8_inputs(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float]:
        """Two projections read the norm's output."""
        hidden = geometry.hidden / mesh.sequence_shards
        return hidden, 2 * hidden + geometry.heads * geometry.args.v_head_dim / mesh.tensor

    def tensor_parallel_sizes(self, geometry: Geometry) -> dict[str, int]:
        channels = geometry.args.kv_lora_rank + geometry.args.qk_pos_emb_head_dim
        return {"channels of MLA's latent and shared key": channels}

    def grid_sizes(self, geometry: Geometry) -> dict[str, int]:
        return {}

    def projections(self, geometry: Geometry) -> Projections:
        args = geometry.args
        queries = 0 if args.q_lora_rank else geometry.heads * (args.qk_head_dim + args.qk_pos_emb_head_dim)
        latents = (args.q_lora_rank or 0) + args.kv_lora_rank + args.qk_pos_emb_head_dim
        return Projections(queries, geometry.heads * args.v_head_dim, latents)

    def muon_matrices(self, module: MegatronModule, linear: str, rows: int) -> Sequence[int] | None:
        return (module.config.qk_head_dim, module.config.v_head_dim) if linear == "linear_kv_up_proj" else None

    def muon_heads(self, module: MegatronModule, linear: str) -> Sequence[int]:
        if linear in ("linear_q_proj", "linear_q_up_proj"):
            return (module.config.qk_head_dim + module.config.qk_pos_emb_head_dim,)
        return self.muon_matrices(module, linear, 0) or ()


class Mlp(LayerKind):
    needs_te = is_mixer = False
    classes = ("MLP",)

    def weights(self, geometry: Geometry) -> int:
        return geometry.mlp_weights(geometry.ffn)

    def largest_weight(self, geometry: Geometry) -> int:
        return geometry.first_mlp_weight(geometry.ffn)

    def mixing_flops(self, geometry: Geometry, document_tokens: float) -> float:
        return 0

    def activations(self, geometry: Geometry, mesh: Mesh, execution: Execution, tokens: float) -> Activations:
        width, chunk = geometry.ffn / mesh.tensor, execution.mlp_chunk_tokens
        if chunk and not execution.mlp_replays_chunks:
            return Activations(3 * width, 2 * width * min(1, chunk / tokens))
        return Activations(3 * width, 2 * width, chunk)

    def fp8_inputs(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float]:
        inputs = geometry.hidden / mesh.sequence_shards + geometry.ffn / mesh.tensor
        return inputs, inputs

    def context_traffic(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> float:
        return 0

    def projections(self, geometry: Geometry) -> Projections | None:
        return Projections(self.largest_weight(geometry) // geometry.hidden, geometry.ffn)

    def tensor_parallel_sizes(self, geometry: Geometry) -> dict[str, int]:
        return {"feed-forward channels": geometry.ffn}

    def muon_matrices(self, module: MegatronModule, linear: str, rows: int) -> Sequence[int] | None:
        return (rows // 2, rows // 2) if linear == "linear_fc1" and module.config.gated_linear_unit else None


class Experts(Mlp):
    classes = ("TEGroupedMLP",)

    def weights(self, geometry: Geometry) -> int:
        """The shared expert and the router."""
        shared = geometry.mlp_weights(geometry.args.moe_shared_expert_intermediate_size or 0)
        return shared + geometry.hidden * (geometry.args.num_experts or 0)

    def largest_weight(self, geometry: Geometry) -> int:
        return geometry.first_mlp_weight(geometry.args.moe_shared_expert_intermediate_size or 0)

    def routed_weights(self, geometry: Geometry) -> tuple[int, int]:
        each = geometry.mlp_weights(geometry.expert_ffn)
        return (geometry.args.num_experts or 0) * each, geometry.args.moe_router_topk * each

    def activations(self, geometry: Geometry, mesh: Mesh, execution: Execution, tokens: float) -> Activations:
        width, copies = self._width_and_copies(geometry, mesh)
        if not execution.experts_in_products:
            return Activations(3 * width + copies, 2 * width + 2 * copies)
        routed, arrived, replayed = self._in_products(geometry, mesh, execution)
        working = 3 * routed + copies + arrived + replayed / 2  # FP8's smaller operands make room for the other half
        return Activations(3 * width - routed + arrived, working)

    def fp8_inputs(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float]:
        """The router still keeps the norm's output."""
        inputs, shared = sum(self._width_and_copies(geometry, mesh)), geometry.args.moe_shared_expert_intermediate_size
        replayed = 0.0
        if execution.experts_in_products:
            _, arrived, replayed = self._in_products(geometry, mesh, execution)
            inputs = (shared or 0) / mesh.tensor + arrived
        return inputs + replayed, inputs + bool(shared) * geometry.hidden / mesh.sequence_shards

    def projections(self, geometry: Geometry) -> None:
        return None

    def _in_products(self, geometry: Geometry, mesh: Mesh, execution: Execution) -> tuple[float, float, float]:
        """For a token: its routed experts' channels; its copies' elements, if they travel; gate and up, if replayed."""
        routed = geometry.args.moe_router_topk * geometry.expert_ffn / mesh.tensor
        arrived = self._width_and_copies(geometry, mesh)[1] * (mesh.expert * mesh.expert_tensor > 1)
        return routed, arrived, 2 * routed * (execution.replays_experts and not (execution.recomputes or arrived))

    def _width_and_copies(self, geometry: Geometry, mesh: Mesh) -> tuple[float, float]:
        """For a token: the channels of all experts that it meets, and the elements of its copies for routed ones."""
        chosen, shared = geometry.args.moe_router_topk, geometry.args.moe_shared_expert_intermediate_size or 0
        return (chosen * geometry.expert_ffn + shared) / mesh.tensor, chosen * geometry.hidden / mesh.sequence_shards

    def tensor_parallel_sizes(self, geometry: Geometry) -> dict[str, int]:
        return {}


LAYER_KINDS: dict[str, LayerKind] = {
    "K": Kda("KDA"),
    "+": LatentAttention("MLA"),
    "*": Attention("attention"),
    "-": Mlp("MLP"),
    "E": Experts("experts"),
    "G": Gdn("Gated DeltaNet"),
    "M": StateSpace("Mamba"),
    "D": LayerKind("DeepSeek sparse attention"),
    "C": LayerKind("compressed sparse attention"),
    "H": LayerKind("heavily compressed attention"),
    "W": LayerKind("window-only attention"),
}
"""By the symbol that a kind has in `--hybrid-layer-pattern`."""


def layer_kind(symbol: str) -> LayerKind:
    if symbol not in LAYER_KINDS:
        known = ", ".join(f"{other} ({kind.name})" for other, kind in LAYER_KINDS.items())
        raise ConfigError(f"--hybrid-layer-pattern has the unknown layer '{symbol}'. Choose from: {known}.")
    return LAYER_KINDS[symbol]


def share_sent(ranks: int) -> float:
    """The share of a tensor that leaves a rank when the tensor is spread evenly over `ranks`."""
    return 1 - 1 / ranks
