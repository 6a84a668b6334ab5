"""The choices about how a model is executed that decide its memory and traffic."""

from dataclasses import dataclass, field
from typing import Literal


@dataclass(kw_only=True)
class Execution:
    """It starts as stock Megatron's. Each patch's `estimate` hook then records what that patch does.

    Token counts are for one rank, and 0 means all of its tokens at once.
    """

    recomputes: bool = False
    """Only the input of each checkpoint is kept, and its layers run again in the backward pass."""
    layers_per_checkpoint: int = 1
    kept_layers: int = 0
    """Layers at the end of a pipeline stage that are not recomputed."""
    offloads_inputs: bool = False
    """The checkpoints' inputs wait in host memory."""
    stores_attention_logits: bool = True
    mixer_segment_tokens: dict[str, int] = field(default_factory=dict)
    """By layer symbol: the tokens that a whole mixer takes at a time, and replays in the backward pass."""
    mlp_joins_segments: bool = False
    """An MLP that shares a checkpoint with such a mixer goes by the same segments."""
    recurrence_segment_tokens: int = 0
    """Tokens that the delta rule takes at a time, where the rest of its layer takes them all."""
    own_delta_rule: bool = False
    """KDA runs on our kernels, whose backward pass needs less room than FLA's."""
    experts_in_products: bool = False
    """Routed experts keep only gate and up: no activation, and no copy of a token that is on their rank."""
    mlp_chunk_tokens: int = 0
    mlp_replays_chunks: bool = False
    saves_fp8: bool = False
    """Large projections save their inputs in FP8."""
    replays_experts: bool = False
    """In FP8, experts whose tokens do not travel keep neither gate nor up, unless layers are recomputed."""
    loss_bytes: float | None = None
    """What the output layer and the loss need, if they do not hold all logits as stock does."""
    extra_loss_bytes: float = 0.0
    """Anything else that a patch holds only while the loss and its gradient are computed."""
    matrix_state_bytes: int = 8
    """The optimizer's state for each entry of a weight matrix, the master weight aside."""
    matrix_buffers: Literal["flat", "padded", "compact"] = "flat"
    """Under the distributed optimizer: cut evenly; or in one of the two layouts that keep each matrix on one rank."""
    all_to_all_ranks: int = 1
    """Context-parallel ranks that exchange attention heads; keys and values go round a ring between such groups."""
    recurrence_exchanges_heads: bool = True
    """False if only the recurrent state travels between context-parallel ranks."""
    extra_device_bytes: float = 0.0
    """Anything else that a patch holds on the device at the peak."""
    extra_host_bytes: float = 0.0
    extra_sent_bytes: dict[str, float] = field(default_factory=dict)
    """Anything else that a rank sends in a step, under a name for `yunmo plan` to show."""
