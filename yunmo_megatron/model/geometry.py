"""A model's layers, sizes and work, read from Megatron's flags without building it."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import dataclass

from yunmo_megatron.config import ModelGeometry
from yunmo_megatron.errors import ConfigError


@dataclass(frozen=True, kw_only=True)
class Geometry:
    args: Namespace
    model: ModelGeometry
    layers: str
    """A symbol for each block, as in a hybrid pattern; a GPT layer is two blocks."""
    hybrid: bool
    hidden: int
    heads: int
    groups: int
    head_width: int
    ffn: int
    expert_ffn: int
    vocabulary: int

    @classmethod
    def of(cls, args: Namespace, model: ModelGeometry) -> Geometry:
        """`args` may be from before Megatron's validation or after it."""
        pattern = args.hybrid_layer_pattern
        required = ["hidden-size", "num-attention-heads", "seq-length", *([] if pattern else ["num-layers"])]
        for flag in [*required, "micro-batch-size"]:
            if (getattr(args, flag.replace("-", "_")) or 0) < 1:
                raise ConfigError(
                    f"--{flag} must be set, and positive. To start from a whole model, use --recipe tiny."
                )
        hidden, heads = args.hidden_size, args.num_attention_heads
        ffn = args.ffn_hidden_size or (int(hidden * 8 / 3 / 64) * 64 if args.swiglu else 4 * hidden)
        return cls(
            args=args,
            model=model,
            layers=pattern.partition("/")[0].replace("|", "") if pattern else _gpt_layers(args),
            hybrid=bool(pattern),
            hidden=hidden,
            heads=heads,
            groups=(args.num_query_groups or 1) if args.group_query_attention else heads,
            head_width=args.kv_channels or hidden // heads,
            ffn=ffn,
            expert_ffn=args.moe_ffn_hidden_size or ffn,
            vocabulary=args.vocab_size or getattr(args, "padded_vocab_size", None) or 0,
        )

    @property
    def pattern_parts(self) -> list[str]:
        """The hybrid pattern, where the user has cut it into pipeline stages; else one part."""
        return (self.args.hybrid_layer_pattern or "").partition("/")[0].split("|")

    @property
    def kda_width(self) -> int:
        return self.args.linear_num_key_heads * self.args.linear_key_head_dim

    def attention_widths(self, symbol: str) -> tuple[int, int, int]:
        """Key-value heads, and one head's width for queries and for values."""
        if symbol == "+":
            return self.heads, self.args.qk_head_dim + self.args.qk_pos_emb_head_dim, self.args.v_head_dim
        return self.groups, self.head_width, self.head_width

    def mlp_weights(self, width: int) -> int:
        return self.hidden * width * (3 if self.args.swiglu or self.args.quick_geglu else 2)

    def weights(self, symbol: str) -> int:
        """Entries in a block's matrices, routed experts aside."""
        args, hidden = self.args, self.hidden
        if symbol == "K":
            narrow = args.linear_key_head_dim * (hidden + self.kda_width)
            gate = narrow if self.model.kda_two_stage_gates else hidden * self.kda_width
            return hidden * (4 * self.kda_width + args.linear_num_key_heads) + 2 * gate
        if symbol == "*":
            return hidden * self.head_width * ((2 + args.attention_output_gate) * self.heads + 2 * self.groups)
        if symbol == "+":
            queries = self.heads * self.attention_widths("+")[1]
            query = args.q_lora_rank * (hidden + queries) if args.q_lora_rank else hidden * queries
            up = args.kv_lora_rank * self.heads * (args.qk_head_dim + args.v_head_dim)
            return query + hidden * (args.kv_lora_rank + args.qk_pos_emb_head_dim + self.heads * args.v_head_dim) + up
        if symbol == "E":
            return self.mlp_weights(args.moe_shared_expert_intermediate_size or 0) + hidden * (args.num_experts or 0)
        return self.mlp_weights(self.ffn) if symbol == "-" else 0

    @property
    def parameters(self) -> int:
        """Matrices and embeddings; norms, biases and convolutions add about a thousandth."""
        experts = self.layers.count("E") * (self.args.num_experts or 0) * self.mlp_weights(self.expert_ffn)
        ends = self.vocabulary * self.hidden * (1 + self.args.untie_embeddings_and_output_weights)
        return sum(map(self.weights, self.layers)) + experts + ends

    def flops_per_token(self, context: float) -> float:
        """Forward and backward, with no recompute. `context` is the mean length of a token's document.

        Six for each weight that a token meets; attention with its causal half; the delta rule as a recurrence.
        """
        routed = self.layers.count("E") * self.args.moe_router_topk * self.mlp_weights(self.expert_ffn)
        weights = sum(map(self.weights, self.layers)) + routed + self.vocabulary * self.hidden
        attention = sum(self.heads * sum(self.attention_widths(s)[1:]) for s in self.layers if s in "*+")
        recurrence = self.layers.count("K") * 3 * self.kda_width * self.args.linear_value_head_dim
        return 6 * (weights + recurrence) + 3 * attention * context


def _gpt_layers(args: Namespace) -> str:
    frequency = args.moe_layer_freq
    if isinstance(frequency, str):  # a pattern is a Python expression, which only Megatron evaluates
        frequency = int(frequency) if frequency.isdigit() else 1
    sparse = frequency if isinstance(frequency, list) else [i % frequency == 0 for i in range(args.num_layers)]
    mixer = "+" if args.multi_latent_attention else "*"
    return "".join(mixer + ("E" if args.num_experts and has_experts else "-") for has_experts in sparse)
